// Other libraries' arrays, by DLPack, the buffer protocol or `__cuda_array_interface__`.
#pragma once

#include <boost/container/small_vector.hpp>

#include <span>

#include "base/extent.hpp"
#include "python/native/handles.hpp"

namespace peerlane::python {

/// `keep` is for an array that the program itself has asked to wrap.
enum class Use { read, write, keep };

/// An array as its producer describes it.
struct Foreign {
  [[nodiscard]] std::uint64_t size() const {
    std::uint64_t bytes = element_bytes;
    for (const std::uint64_t length : shape) bytes *= length;
    return bytes;
  }

  [[nodiscard]] bool contiguous() const {
    std::uint64_t step = element_bytes;
    for (std::size_t i = shape.size(); i-- > 0; step *= shape[i]) {
      if (shape[i] != 1 && strides[i] != static_cast<std::int64_t>(step)) return size() == 0;
    }
    return true;
  }

  Address first = 0;
  std::uint64_t element_bytes = 1;
  boost::container::small_vector<std::uint64_t, 6> shape;
  boost::container::small_vector<std::int64_t, 6> strides;  ///< In bytes.
  bool on_host = true;
  Traits traits;
  std::shared_ptr<const void> owner;
};

/// Throws unless it is an array whose memory is its value.
Foreign describe(nb::handle array);

/// Whether its class has `__dlpack__`.
bool has_dlpack(nb::handle object);
/// Whether `describe` would take it by `__cuda_array_interface__`.
bool has_only_cuda_array_interface(nb::handle object);

/// A `memoryview` of it. Throws unless it has the buffer protocol, and holds no Python objects.
nb::object memory_of(nb::handle object);

/// The contiguous host memory of an object with the buffer protocol, or with DLPack.
struct HostBytes {
  HostBytes(nb::handle object, Use use);

  std::span<std::byte> bytes;
  Element element;
  std::shared_ptr<const void> owner;
};

}  // namespace peerlane::python
