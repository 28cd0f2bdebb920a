// What a call is given in place of a buffer: an array, or a list or a dict of them.
#pragma once

#include "python/native/foreign.hpp"
#include "python/native/stream.hpp"

namespace peerlane::python {

struct Operand {
  Buffer buffer;
  Traits traits;
};

/// An array, wrapped on `place` with its shape. It stays alive as long as the result's buffers do.
PyTensor import_array(nb::handle array, const PlacePtr& place);

/// The bytes of a `Buffer`, a `Tensor`, an array, or a list or a dict of those, one after another.
/// `ordering` comes to follow their frameworks' streams.
Operand operand(nb::handle given, const PlacePtr& place, Use use, Ordering& ordering);

/// The same, for `Device.wrap`. Throws if they are another device's.
PyBuffer wrapped(nb::handle given, const PlacePtr& place);

/// From a sequence of integers, or an array of them with one dimension, on the host or a GPU.
/// `what` names them in an error: `blocks: the indices`.
std::vector<std::uint64_t> indices_from(nb::handle given, const PlacePtr& place, const char* what);

}  // namespace peerlane::python
