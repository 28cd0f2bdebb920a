// Buffers, their views, and tensors.
#include <nanobind/stl/pair.h>

#include "base/extent.hpp"
#include "python/native/array.hpp"
#include "python/native/future.hpp"

namespace peerlane::python {
namespace {

using Lengths = std::vector<std::uint64_t>;
using Strides = std::vector<std::int64_t>;
using Pair = std::optional<std::pair<std::int32_t, std::int32_t>>;

/// DLPack has the producer order the consumer's stream after the work that writes the array.
nb::object to_dlpack(const PyBuffer& self, nb::handle stream, Pair max_version, Pair dl_device,
                     std::optional<bool> copy) {
  const auto device = dlpack_device(self);
  if (copy.value_or(false) || dl_device.value_or(device) != device)
    throw nb::buffer_error("a buffer is only viewed where it is; copy the view");
  const detail::View view = detail::Handles::view(self.buffer);
  const auto& service = view.memory->service;
  if (!stream.equal(nb::int_(-1))) {
    const PyFuture written(self.place, unlocked([&] {
                             return detail::Handles::future<Future<void>>(
                                 service, service->observe(view, {}));
                           }));
    if (device.first == dlpack::cpu) {
      written.wait();
    } else {
      written.wait_on(stream.is_none() ? nb::int_(1) : nb::borrow(stream));
    }
  }
  return export_array(self, max_version && max_version->first >= 1);
}

std::string buffer_repr(const PyBuffer& self) {
  return repr_on("Buffer", self,
                 fmt::format(": {} bytes{}{}", self.buffer.size(),
                             self.buffer.contiguous() ? "" : ", scattered",
                             self.read_only ? ", read-only" : ""));
}

std::string tensor_repr(const PyTensor& self) {
  return repr_on("Tensor", self,
                 fmt::format(": shape {}, strides {}", self.tensor.shape, self.tensor.strides));
}

PyBuffer concat_views(const std::vector<PyBuffer>& views) {
  std::vector<Buffer> parts;
  bool read_only = false;
  for (const PyBuffer& view : views) {
    parts.push_back(view.buffer);
    read_only |= view.read_only;
  }
  Buffer whole = concat(parts);
  return {views.at(0).place, std::move(whole), read_only};
}

}  // namespace

void bind_buffer(nb::module_& module) {
  nb::class_<PyBuffer>(module, "Buffer", nb::is_final())
      .def("size", [](const PyBuffer& self) { return self.buffer.size(); })
      .def("device", [](const PyBuffer& self) { return PyDevice{self.place}; })
      .def("address", [](const PyBuffer& self) { return address_of(self.buffer.address()); })
      .def("contiguous", [](const PyBuffer& self) { return self.buffer.contiguous(); })
      .def("clear_failure", [](const PyBuffer& self) { self.buffer.clear_failure(); })
      .def("in_place",
           [](nb::pointer_and_handle<PyBuffer> self) {
             const std::span<std::byte> bytes = self.p->buffer.in_place();
             return call_package("peerlane._arrays", "in_place", self.h, address_of(bytes.data()),
                                 bytes.size(), self.p->read_only);
           })
      .def(
          "slice",
          [](const PyBuffer& self, std::uint64_t offset, std::uint64_t bytes) {
            return self.with(self.buffer.slice(offset, bytes));
          },
          "offset"_a, "bytes"_a)
      .def(
          "strided",
          [](const PyBuffer& self, const Lengths& shape, const Strides& strides,
             std::uint64_t element_bytes, std::uint64_t origin) {
            return self.with(self.buffer.strided(shape, strides, element_bytes, origin));
          },
          "shape"_a, "byte_strides"_a, "element_bytes"_a, "origin"_a = 0)
      .def(
          "blocks",
          [](const PyBuffer& self, std::uint64_t block_bytes, Lengths indices) {
            return self.with(self.buffer.blocks(block_bytes, std::move(indices)));
          },
          "block_bytes"_a, "indices"_a)
      .def("__repr__", buffer_repr)
      .def("__dlpack_device__", dlpack_device)
      .def("__dlpack__", to_dlpack, nb::kw_only(), "stream"_a = nb::none(),
           "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none());
  module.def("concat", concat_views, "views"_a);

  nb::class_<PyTensor>(module, "Tensor", nb::is_final())
      .def("__repr__", tensor_repr)
      .def_prop_ro("view",
                   [](const PyTensor& self) {
                     return PyBuffer{self.place, self.tensor.view, self.read_only};
                   })
      .def_prop_ro("storage",
                   [](const PyTensor& self) {
                     return PyBuffer{self.place, self.tensor.storage, self.read_only};
                   })
      .def_prop_ro("shape", [](const PyTensor& self) { return self.tensor.shape; })
      .def_prop_ro("strides", [](const PyTensor& self) { return self.tensor.strides; });
  module.def(
      "tensor",
      [](const PyBuffer& storage, const Lengths& shape, const Strides& strides,
         std::uint64_t element_bytes, std::uint64_t origin) {
        return PyTensor{storage.place,
                        tensor(storage.buffer, shape, strides, element_bytes, origin),
                        storage.read_only};
      },
      "storage"_a, "shape"_a, "byte_strides"_a, "element_bytes"_a, "origin"_a = 0);
}

}  // namespace peerlane::python
