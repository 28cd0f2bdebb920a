// What `peerlane.torch` needs beyond the public classes.
#pragma once

#include "python/native/handles.hpp"

namespace peerlane::python {

/// Of a `peerlane.Runtime`, which it keeps open. It is dropped under the GIL.
std::shared_ptr<const Runtime> runtime_of(nb::handle runtime);

/// Its devices.
std::vector<PlacePtr> places_of(nb::handle runtime);

void bind_ranks(nb::module_& module);

}  // namespace peerlane::python
