// Buffers as other libraries' arrays.
#include <nanobind/stl/pair.h>

#include <tuple>
#include <type_traits>

#include "api/handles.hpp"
#include "python/native/future.hpp"

namespace peerlane::python {
namespace {

using Pair = std::pair<std::int32_t, std::int32_t>;

Pair dlpack_device(const PyBuffer& buffer) {
  if (!buffer.buffer.contiguous())
    throw nb::buffer_error("a scattered view is no array; view its parent, and index that");
  const detail::View view = detail::Handles::view(buffer.buffer);
  if (view.memory->in_place) return {kDLCPU, 0};
  if (buffer.place->ordinal < 0)
    throw nb::buffer_error(
        "the buffer is a node's, or of a private context, so no array can reach it; use read()");
  return {kDLCUDA, buffer.place->ordinal};
}

template <class Managed>
nb::object capsule_of(const PyBuffer& buffer) {
  // Its deleter may run without the GIL, and may outlive the interpreter.
  struct Export {
    Managed managed;
    Buffer buffer;
    std::int64_t length;
    std::int64_t stride = 1;
    std::shared_ptr<Loan> loan{};
  };
  auto made = std::make_unique<Export>(
      Export{{}, buffer.buffer, static_cast<std::int64_t>(buffer.buffer.size())});
  lend(buffer, made->loan);
  Managed& managed = made->managed;
  managed.manager_ctx = made.get();
  managed.deleter = [](Managed* last) { delete static_cast<Export*>(last->manager_ctx); };
  managed.dl_tensor.data = buffer.buffer.address();
  const auto [type, ordinal] = dlpack_device(buffer);
  managed.dl_tensor.device = {static_cast<DLDeviceType>(type), ordinal};
  managed.dl_tensor.ndim = 1;
  managed.dl_tensor.dtype = {kDLUInt, 8, 1};
  managed.dl_tensor.shape = &made->length;
  managed.dl_tensor.strides = &made->stride;
  if constexpr (dlpack::is_versioned<Managed>) {
    managed.version = {1, 0};
    managed.flags = buffer.traits.read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0;
  }
  PyObject* const capsule = PyCapsule_New(&managed, dlpack::fresh<Managed>, [](PyObject* self) {
    if (PyCapsule_IsValid(self, dlpack::fresh<Managed>) != 0)
      dlpack::call_deleter<Managed>(PyCapsule_GetPointer(self, dlpack::fresh<Managed>));
  });
  if (capsule == nullptr) throw nb::python_error();
  std::ignore = made.release();
  return nb::steal(capsule);
}

/// Settles once the work that writes the buffer has, that of its own framework too.
PyFuture observe_writers(const PyBuffer& self) {
  Ordering ordering(nb::none(), *self.place);
  ordering.follow(self.traits, *self.place);
  return {self.place, unlocked([&] { return observe(self.buffer, ordering.start_now()); })};
}

/// DLPack has the producer order the consumer's stream after the work that writes the array.
nb::object to_dlpack(const PyBuffer& self, nb::handle stream, std::optional<Pair> max_version,
                     std::optional<Pair> dl_device, std::optional<bool> copy) {
  const Pair device = dlpack_device(self);
  if (copy.value_or(false) || dl_device.value_or(device) != device)
    throw nb::buffer_error("a buffer is only viewed where it is; copy the view");
  if (!stream.equal(nb::int_(-1))) {
    const PyFuture written = observe_writers(self);
    if (device.first == kDLCPU) {
      written.wait();
    } else {
      written.wait_on(stream.is_none() ? nb::int_(1) : nb::borrow(stream));
    }
  }
  if (max_version && max_version->first >= 1) return capsule_of<DLManagedTensorVersioned>(self);
  if (self.traits.read_only)
    throw nb::buffer_error("the buffer is read-only, which DLPack before 1.0 cannot say");
  return capsule_of<DLManagedTensor>(self);
}

/// It waits on the host and names no stream, since some consumers ignore the one that is named.
nb::dict to_cuda_array_interface(const PyBuffer& self) {
  if (!self.buffer.contiguous() || self.place->ordinal < 0 ||
      detail::Handles::memory(self.buffer)->in_place) {
    throw nb::attribute_error(
        "only a contiguous buffer in a GPU's memory, and neither a node's nor of a private "
        "context, "
        "has __cuda_array_interface__");
  }
  observe_writers(self).wait();
  lend(self, self.loan);
  const Address address = self.buffer.size() > 0 ? address_of(self.buffer.address()) : 0;
  nb::dict interface;
  interface["version"] = 3;
  interface["shape"] = nb::make_tuple(self.buffer.size());
  interface["strides"] = nb::none();
  interface["typestr"] = "|u1";
  interface["data"] = nb::make_tuple(address, self.traits.read_only);
  interface["stream"] = nb::none();
  return interface;
}

}  // namespace

void bind_export(nb::class_<PyBuffer>& buffer) {
  buffer.def("__dlpack_device__", dlpack_device)
      .def("__dlpack__", to_dlpack, nb::kw_only(), "stream"_a = nb::none(),
           "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def_prop_ro("__cuda_array_interface__", to_cuda_array_interface);
}

}  // namespace peerlane::python
