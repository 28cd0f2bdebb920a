// DLPack's capsules. nanobind's own import cannot name a stream, and goes through Python, which
// costs more than a transfer does.
#pragma once

#include <dlpack/dlpack.h>

#include <type_traits>

namespace peerlane::python::dlpack {

template <class Managed>
inline constexpr bool is_versioned = std::is_same_v<Managed, DLManagedTensorVersioned>;

/// The name of a capsule of that type, before and after it is consumed.
template <class Managed>
inline constexpr const char* fresh = is_versioned<Managed> ? "dltensor_versioned" : "dltensor";
template <class Managed>
inline constexpr const char* used =
    is_versioned<Managed> ? "used_dltensor_versioned" : "used_dltensor";

template <class Managed>
void call_deleter(void* pointer) {
  auto* const managed = static_cast<Managed*>(pointer);
  if (managed->deleter != nullptr) managed->deleter(managed);
}

}  // namespace peerlane::python::dlpack
