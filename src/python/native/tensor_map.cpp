#include "python/native/future.hpp"
#include "python/native/records.hpp"

namespace peerlane::python {
namespace {

decltype(TensorMapSpec::format) format_from(nb::handle given) {
  const auto is = [&](const char* name) {
    return nb::isinstance(given, package("peerlane._records", name));
  };
  if (is("Tiled")) return Tiled{converted<std::vector<std::uint32_t>>(given, "box")};
  if (is("Im2col")) {
    return Im2col{converted<std::vector<int>>(given, "lower_corner"),
                  converted<std::vector<int>>(given, "upper_corner"),
                  converted<std::uint32_t>(given, "channels"),
                  converted<std::uint32_t>(given, "pixels")};
  }
  if (!is("WideIm2col")) throw nb::type_error("format is a Tiled, an Im2col or a WideIm2col");
  return WideIm2col{converted<int>(given, "lower_corner"), converted<int>(given, "upper_corner"),
                    converted<std::uint32_t>(given, "channels"),
                    converted<std::uint32_t>(given, "pixels"), converted<bool>(given, "w128")};
}

/// For the enumerations whose members are counts of bytes.
template <class Enum>
Enum byte_count(const char* what, nb::handle given,
                std::initializer_list<std::string_view> counts) {
  choose(what, given, counts);
  return static_cast<Enum>(std::stoi(nb::str(given).c_str()));
}

PyTensorMap make_map(const PyDevice& self, const PyBuffer& buffer, nb::handle type,
                     std::vector<std::uint64_t> shape, nb::handle format,
                     std::vector<std::int64_t> strides, std::vector<std::uint32_t> element_strides,
                     nb::handle interleave, nb::handle swizzle, nb::handle l2_promotion,
                     nb::handle fill) {
  begin_call(*self.place);
  const TensorMapSpec spec{
      member<MapType>("type", type,
                      {"u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64", "f16", "bf16", "tf32",
                       "f32", "f64", "fp4", "fp6", "fp8", "packed_fp4"}),
      std::move(shape),
      std::move(strides),
      format_from(format),
      std::move(element_strides),
      byte_count<Interleave>("interleave", interleave, {"0", "16", "32"}),
      byte_count<Swizzle>("swizzle", swizzle, {"0", "32", "64", "128"}),
      byte_count<L2Promotion>("l2_promotion", l2_promotion, {"0", "64", "128", "256"}),
      member<OutOfBounds>("fill", fill, {"zero", "nan"})};
  return {self.place, unlocked([&] { return self.place->device.tensor_map(buffer.buffer, spec); }),
          buffer.traits.of_view()};
}

}  // namespace

void bind_tensor_map(nb::module_& module, nb::class_<PyDevice>& device) {
  nb::class_<PyTensorMap>(module, "TensorMap", nb::is_final())
      .def("__repr__",
           [](const PyTensorMap& self) {
             return repr_on("TensorMap", self,
                            fmt::format(": over {} bytes", self.map.buffer().size()));
           })
      .def("buffer",
           [](const PyTensorMap& self) {
             return PyBuffer{self.place, self.map.buffer(), self.traits};
           })
      .def("encoded", [](const PyTensorMap& self) {
        return nb::bytes(self.map.encoded().data(), self.map.encoded().size());
      });
  device.def("tensor_map", make_map, "buffer"_a, nb::kw_only(), "type"_a, "shape"_a, "format"_a,
             "strides"_a = nb::tuple(), "element_strides"_a = nb::tuple(), "interleave"_a = 0,
             "swizzle"_a = 0, "l2_promotion"_a = 0, "fill"_a = "zero");
}

}  // namespace peerlane::python
