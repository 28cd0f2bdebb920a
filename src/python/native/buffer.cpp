// Buffers and remotes, their views, and tensors.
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

std::string remote_repr(const PyRemote& self) {
  const Remote& remote = self.remote;
  return fmt::format("<peerlane.Remote {} of {}: {} bytes{}>", quote(remote.name()),
                     remote.peer().empty() ? "this runtime" : quote(remote.peer()), remote.size(),
                     remote.writable() ? "" : ", read-only");
}

// Buffers and remotes have the same views.
const Buffer& bytes_of(const PyBuffer& self) { return self.buffer; }
const Remote& bytes_of(const PyRemote& self) { return self.remote; }

template <class View>
View concat_views(const std::vector<View>& views) {
  std::vector<std::decay_t<decltype(bytes_of(views[0]))>> parts;
  JoinedTraits traits;
  TypedRuns types;
  for (const View& view : views) {
    const std::uint64_t size = parts.emplace_back(bytes_of(view)).size();
    types.add(view.traits.manifest, 0, size);
    traits.add(view.traits, size);
  }
  auto whole = concat(parts);
  View joined{views.at(0).place, std::move(whole), std::move(traits).take()};
  joined.traits.manifest = types.manifest();
  return joined;
}

template <class View>
View slice_of(const View& self, std::uint64_t offset, std::uint64_t bytes) {
  View slice = self.with(bytes_of(self).slice(offset, bytes));
  if (!self.traits.manifest.list) return slice;
  TypedRuns types;
  types.add(self.traits.manifest, offset, offset + bytes);
  slice.traits.manifest = types.manifest();
  return slice;
}

template <class View>
void bind_views(nb::module_& module, nb::class_<View>& type) {
  type.def("size", [](const View& self) { return bytes_of(self).size(); })
      .def("slice", slice_of<View>, "offset"_a, "bytes"_a)
      .def(
          "strided",
          [](const View& self, const Lengths& shape, const Strides& strides,
             std::uint64_t element_bytes, std::uint64_t origin) {
            return self.with(bytes_of(self).strided(shape, strides, element_bytes, origin));
          },
          "shape"_a, "byte_strides"_a, "element_bytes"_a, "origin"_a = 0)
      .def(
          "blocks",
          [](const View& self, std::uint64_t block_bytes, nb::handle indices) {
            return self.with(bytes_of(self).blocks(
                block_bytes, indices_from(indices, self.place, "blocks: the indices")));
          },
          "block_bytes"_a, "indices"_a)
      .def(
          "ranges",
          [](const View& self, nb::handle offsets, nb::handle sizes) {
            return self.with(
                bytes_of(self).ranges(indices_from(offsets, self.place, "ranges: the offsets"),
                                      indices_from(sizes, self.place, "ranges: the sizes")));
          },
          "offsets"_a, "sizes"_a);
  module.def("concat", concat_views<View>, "views"_a);
}

}  // namespace

void bind_buffer(nb::module_& module) {
  nb::class_<PyBuffer> buffer(module, "Buffer", nb::is_final());
  buffer.def("device", [](const PyBuffer& self) { return PyDevice{self.place}; })
      .def("address", [](const PyBuffer& self) { return address_of(self.buffer.address()); })
      .def("contiguous", [](const PyBuffer& self) { return self.buffer.contiguous(); })
      .def("clear_failure", [](const PyBuffer& self) { self.buffer.clear_failure(); })
      .def("in_place",
           [](nb::pointer_and_handle<PyBuffer> self) {
             const std::span<std::byte> bytes = self.p->buffer.in_place();
             return call_package("peerlane._arrays", "in_place", self.h, address_of(bytes.data()),
                                 bytes.size(), self.p->traits.read_only);
           })
      .def("__repr__", buffer_repr);
  bind_export(buffer);
  bind_views(module, buffer);

  nb::class_<PyRemote> remote(module, "Remote", nb::is_final());
  remote.def("peer", [](const PyRemote& self) { return text_from(self.remote.peer()); })
      .def("name", [](const PyRemote& self) { return text_from(self.remote.name()); })
      .def("writable", [](const PyRemote& self) { return self.remote.writable(); })
      .def("incarnation", [](const PyRemote& self) { return self.remote.incarnation(); })
      .def("__repr__", remote_repr);
  bind_views(module, remote);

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
