// Buffers as other libraries' arrays.
#include <tuple>
#include <type_traits>

#include "api/handles.hpp"
#include "python/native/array.hpp"

namespace peerlane::python {
namespace {

template <class Managed>
nb::object capsule_of(const PyBuffer& buffer) {
  // It holds no Python object, so its deleter needs no GIL and may outlive the interpreter.
  struct Export {
    Managed managed;
    Buffer buffer;
    std::int64_t length;
    std::int64_t stride = 1;
  };
  auto made = std::make_unique<Export>(
      Export{{}, buffer.buffer, static_cast<std::int64_t>(buffer.buffer.size())});
  Managed& managed = made->managed;
  managed.context = made.get();
  managed.deleter = [](Managed* last) { delete static_cast<Export*>(last->context); };
  managed.array.data = buffer.buffer.address();
  std::tie(managed.array.device.device_type, managed.array.device.device_id) =
      dlpack_device(buffer);
  managed.array.ndim = 1;
  managed.array.dtype = nb::dtype<std::uint8_t>();
  managed.array.shape = &made->length;
  managed.array.strides = &made->stride;
  if constexpr (std::is_same_v<Managed, dlpack::Versioned>)
    managed.flags = buffer.read_only ? dlpack::read_only : 0;
  PyObject* const capsule = PyCapsule_New(&managed, Managed::fresh, [](PyObject* self) {
    if (PyCapsule_IsValid(self, Managed::fresh) != 0)
      dlpack::call_deleter<Managed>(PyCapsule_GetPointer(self, Managed::fresh));
  });
  if (capsule == nullptr) throw nb::python_error();
  std::ignore = made.release();
  return nb::steal(capsule);
}

}  // namespace

std::pair<std::int32_t, std::int32_t> dlpack_device(const PyBuffer& buffer) {
  if (!buffer.buffer.contiguous())
    throw nb::buffer_error("a scattered view is no array; view its parent, and index that");
  const detail::View view = detail::Handles::view(buffer.buffer);
  if (view.memory->in_place) return {dlpack::cpu, 0};
  if (buffer.place->ordinal < 0)
    throw nb::buffer_error(
        "the buffer is a node's, or of a private context, so no array can reach it; use read()");
  return {dlpack::cuda, buffer.place->ordinal};
}

nb::object export_array(const PyBuffer& buffer, bool versioned) {
  if (versioned) return capsule_of<dlpack::Versioned>(buffer);
  if (buffer.read_only)
    throw nb::buffer_error("the buffer is read-only, which DLPack before 1.0 cannot say");
  return capsule_of<dlpack::Legacy>(buffer);
}

}  // namespace peerlane::python
