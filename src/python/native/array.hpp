// Other libraries' arrays as buffers, and buffers as theirs.
#pragma once

#include <span>

#include "python/native/stream.hpp"

namespace peerlane::python {

enum class Use { read, write };

/// An array, wrapped on `place` with its shape. It stays alive as long as the result's buffers do.
/// `ordering`, unless null, comes to follow its framework's stream.
PyTensor import_array(nb::handle array, const PlacePtr& place, Ordering* ordering);

/// The bytes of a `Buffer`, a `Tensor`, an array, or a list of those, one after another.
Buffer operand(nb::handle given, const PlacePtr& place, Use use, Ordering& ordering);

/// The same, for `Device.wrap`: it follows no stream, and throws if they are another device's.
PyBuffer wrapped(nb::handle given, const PlacePtr& place);

/// Whether its class has `__dlpack__`.
bool has_dlpack(nb::handle object);

/// A `memoryview` of it. Throws unless it has the buffer protocol, and holds no Python objects.
nb::object memory_of(nb::handle object);

/// Throws if it is read-only.
void check_writable(bool read_only);

/// The contiguous host memory of an object with the buffer protocol, or with DLPack.
struct HostBytes {
  HostBytes(nb::handle object, Use use);

  std::span<std::byte> bytes;
  std::shared_ptr<const void> owner;
};

/// `Buffer.__dlpack_device__`, and the capsule of `Buffer.__dlpack__`.
std::pair<std::int32_t, std::int32_t> dlpack_device(const PyBuffer& buffer);
nb::object export_array(const PyBuffer& buffer, bool versioned);

}  // namespace peerlane::python
