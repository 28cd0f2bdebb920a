// Buffers, their views, and tensors.
#include "base/extent.hpp"
#include "python/native/array.hpp"

namespace peerlane::python {
namespace {

using Lengths = std::vector<std::uint64_t>;
using Strides = std::vector<std::int64_t>;

std::string buffer_repr(const PyBuffer& self) {
  return repr_on("Buffer", self,
                 fmt::format(": {} bytes{}{}", self.buffer.size(),
                             self.buffer.contiguous() ? "" : ", scattered",
                             self.traits.read_only ? ", read-only" : ""));
}

std::string tensor_repr(const PyTensor& self) {
  return repr_on("Tensor", self,
                 fmt::format(": shape {}, strides {}", self.tensor.shape, self.tensor.strides));
}

PyBuffer concat_views(const std::vector<PyBuffer>& views) {
  std::vector<Buffer> parts;
  JoinedTraits traits;
  TypedRuns types;
  for (const PyBuffer& view : views) {
    types.add(view.traits.manifest, 0, view.buffer.size());
    parts.push_back(view.buffer);
    traits.add(view.traits, view.buffer.size());
  }
  Buffer whole = concat(parts);
  PyBuffer joined{views.at(0).place, std::move(whole), std::move(traits).take()};
  joined.traits.manifest = types.manifest();
  return joined;
}

PyBuffer slice_of(const PyBuffer& self, std::uint64_t offset, std::uint64_t bytes) {
  PyBuffer slice = self.with(self.buffer.slice(offset, bytes));
  if (!self.traits.manifest.list) return slice;
  TypedRuns types;
  types.add(self.traits.manifest, offset, offset + bytes);
  slice.traits.manifest = types.manifest();
  return slice;
}

}  // namespace

void bind_buffer(nb::module_& module) {
  nb::class_<PyBuffer> buffer(module, "Buffer", nb::is_final());
  buffer.def("size", [](const PyBuffer& self) { return self.buffer.size(); })
      .def("device", [](const PyBuffer& self) { return PyDevice{self.place}; })
      .def("address", [](const PyBuffer& self) { return address_of(self.buffer.address()); })
      .def("contiguous", [](const PyBuffer& self) { return self.buffer.contiguous(); })
      .def("clear_failure", [](const PyBuffer& self) { self.buffer.clear_failure(); })
      .def("in_place",
           [](nb::pointer_and_handle<PyBuffer> self) {
             const std::span<std::byte> bytes = self.p->buffer.in_place();
             return call_package("peerlane._arrays", "in_place", self.h, address_of(bytes.data()),
                                 bytes.size(), self.p->traits.read_only);
           })
      .def("slice", slice_of, "offset"_a, "bytes"_a)
      .def(
          "strided",
          [](const PyBuffer& self, const Lengths& shape, const Strides& strides,
             std::uint64_t element_bytes, std::uint64_t origin) {
            return self.with(self.buffer.strided(shape, strides, element_bytes, origin));
          },
          "shape"_a, "byte_strides"_a, "element_bytes"_a, "origin"_a = 0)
      .def(
          "blocks",
          [](const PyBuffer& self, std::uint64_t block_bytes, nb::handle indices) {
            return self.with(self.buffer.blocks(block_bytes, indices_from(indices, self.place)));
          },
          "block_bytes"_a, "indices"_a)
      .def("__repr__", buffer_repr);
  bind_export(buffer);
  module.def("concat", concat_views, "views"_a);

  nb::class_<PyTensor>(module, "Tensor", nb::is_final())
      .def("__repr__", tensor_repr)
      .def_prop_ro("view",
                   [](const PyTensor& self) {
                     return PyBuffer{self.place, self.tensor.view, self.traits};
                   })
      .def_prop_ro("storage",
                   [](const PyTensor& self) {
                     return PyBuffer{self.place, self.tensor.storage, self.traits};
                   })
      .def_prop_ro("shape", [](const PyTensor& self) { return self.tensor.shape; })
      .def_prop_ro("strides", [](const PyTensor& self) { return self.tensor.strides; });
  module.def(
      "tensor",
      [](const PyBuffer& storage, const Lengths& shape, const Strides& strides,
         std::uint64_t element_bytes, std::uint64_t origin) {
        return PyTensor{storage.place,
                        tensor(storage.buffer, shape, strides, element_bytes, origin),
                        storage.traits.of_view()};
      },
      "storage"_a, "shape"_a, "byte_strides"_a, "element_bytes"_a, "origin"_a = 0);
}

}  // namespace peerlane::python
