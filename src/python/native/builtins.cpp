#include <nanobind/stl/array.h>

#include "python/native/array.hpp"
#include "python/native/future.hpp"
#include "python/native/records.hpp"

namespace peerlane::python {
namespace {

using Sizes2 = std::array<std::uint64_t, 2>;
using Sizes3 = std::array<std::uint64_t, 3>;

struct PyBuiltins {
  PlacePtr place;
  Builtins kernels;
};

/// What every call has. `more` gives any further input.
struct Call {
  Call(const PyBuiltins& self, nb::handle type_name, nb::handle source, nb::handle to,
       nb::handle stream, std::optional<DataType> to_type = {})
      : place(self.place),
        ordering(begin_call(*place, stream)),
        type(data_type(type_name)),
        in(more(source)),
        out(typed(to, to_type.value_or(type), Use::write)) {}

  Buffer typed(nb::handle array, DataType wanted, Use use) {
    constexpr std::array<Element, 3> elements{
        {{Element::floating, 4}, {Element::floating, 2}, {Element::bfloat, 2}}};
    const Element element = elements.at(static_cast<std::size_t>(wanted));
    Operand given = operand(array, place, use, ordering);
    if (const std::string found = find_mismatch(given.traits.manifest, element); !found.empty())
      raise(Errc::invalid_argument, "the array holds {}, and the type is {}; convert it", found,
            name_of(element));
    return std::move(given.buffer);
  }

  static DataType data_type(nb::handle text) {
    return member<DataType>("type", text, {"f32", "f16", "bf16"});
  }

  Buffer more(nb::handle input) {
    return input.is_none() ? Buffer() : typed(input, type, Use::read);
  }

  template <class Kernel>
  PyFuture run(Kernel kernel) {
    return submit(place, ordering, [&] { return kernel(Options{ordering.start()}); });
  }

  const PlacePtr& place;
  Ordering ordering;
  DataType type;
  Buffer in;
  Buffer out;
};

PyFuture run_unary(const PyBuiltins& self, nb::handle name, nb::handle type, nb::handle source,
                   nb::handle to, nb::handle stream) {
  const auto operation =
      member<Unary>("operation", name,
                    {"identity", "negate", "abs", "square", "reciprocal", "sqrt", "rsqrt", "exp",
                     "log", "sin", "cos", "tanh", "sigmoid", "relu", "gelu", "silu"});
  Call call(self, type, source, to, stream);
  return call.run(
      [&](Options on) { return self.kernels.unary(operation, call.type, call.in, call.out, on); });
}

PyFuture run_binary(const PyBuiltins& self, nb::handle name, nb::handle type, nb::handle left,
                    nb::handle right, nb::handle to, nb::handle stream) {
  const auto operation =
      member<Binary>("operation", name, {"add", "subtract", "multiply", "divide", "max", "min"});
  Call call(self, type, left, to, stream);
  const Buffer other = call.more(right);
  return call.run([&](Options on) {
    return self.kernels.binary(operation, call.type, call.in, other, call.out, on);
  });
}

PyFuture run_cast(const PyBuiltins& self, nb::handle type, nb::handle to_type, nb::handle source,
                  nb::handle to, nb::handle stream) {
  const DataType result = Call::data_type(to_type);
  Call call(self, type, source, to, stream, result);
  return call.run(
      [&](Options on) { return self.kernels.cast(call.type, result, call.in, call.out, on); });
}

PyFuture run_reduce(const PyBuiltins& self, nb::handle name, nb::handle type, nb::handle source,
                    nb::handle to, std::optional<Sizes3> axis, nb::handle stream) {
  const auto operation = member<Reduction>("operation", name, {"sum", "max", "min"});
  Call call(self, type, source, to, stream, DataType::f32);
  return call.run([&](Options on) {
    return axis ? self.kernels.reduce(operation, call.type, {(*axis)[0], (*axis)[1], (*axis)[2]},
                                      call.in, call.out, on)
                : self.kernels.reduce(operation, call.type, call.in, call.out, on);
  });
}

template <auto kernel>
PyFuture run_on_matrix(const PyBuiltins& self, nb::handle type, Sizes2 matrix, nb::handle source,
                       nb::handle to, nb::handle stream) {
  Call call(self, type, source, to, stream);
  return call.run([&](Options on) {
    return (self.kernels.*kernel)(call.type, {matrix[0], matrix[1]}, call.in, call.out, on);
  });
}

template <auto kernel>
PyFuture run_norm(const PyBuiltins& self, nb::handle type, Sizes2 matrix, nb::handle source,
                  nb::handle to, nb::handle weight, nb::handle bias, float epsilon,
                  nb::handle stream) {
  Call call(self, type, source, to, stream);
  NormOptions options{{}, call.more(weight), call.more(bias), epsilon};
  return call.run([&](Options on) {
    options.stream = on.stream;
    return (self.kernels.*kernel)(call.type, {matrix[0], matrix[1]}, call.in, call.out, options);
  });
}

}  // namespace

void bind_builtins(nb::module_& module) {
  const auto stream = "stream"_a = nb::none();
  nb::class_<PyBuiltins> builtins(module, "Builtins", nb::is_final());
  builtins
      .def(
          "__init__",
          [](PyBuiltins* self, const PyDevice& device) {
            new (self) PyBuiltins{device.place, Builtins(device.place->device)};
          },
          "device"_a)
      .def("__repr__", [](const PyBuiltins& self) { return repr_on("Builtins", self); })
      .def("unary", run_unary, "operation"_a, "type"_a, "source"_a, "to"_a, nb::kw_only(), stream)
      .def("binary", run_binary, "operation"_a, "type"_a, "left"_a, "right"_a, "to"_a,
           nb::kw_only(), stream)
      .def("cast", run_cast, "type"_a, "to_type"_a, "source"_a, "to"_a, nb::kw_only(), stream)
      .def("reduce", run_reduce, "operation"_a, "type"_a, "source"_a, "to"_a, nb::kw_only(),
           "axis"_a = nb::none(), stream);
  for (const auto& [name, run] : {std::pair{"softmax", &run_on_matrix<&Builtins::softmax>},
                                  std::pair{"transpose", &run_on_matrix<&Builtins::transpose>}})
    builtins.def(name, run, "type"_a, "matrix"_a, "source"_a, "to"_a, nb::kw_only(), stream);
  for (const auto& [name, run] : {std::pair{"layer_norm", &run_norm<&Builtins::layer_norm>},
                                  std::pair{"rms_norm", &run_norm<&Builtins::rms_norm>}}) {
    builtins.def(name, run, "type"_a, "matrix"_a, "source"_a, "to"_a, nb::kw_only(),
                 "weight"_a = nb::none(), "bias"_a = nb::none(),
                 "epsilon"_a = NormOptions{}.epsilon, stream);
  }
}

}  // namespace peerlane::python
