// Launches, their shapes and their profiles.
#include <boost/container/small_vector.hpp>

#include <algorithm>
#include <bit>
#include <forward_list>
#include <string_view>

#include "base/binding.hpp"
#include "python/native/array.hpp"
#include "python/native/future.hpp"

namespace peerlane::python {
namespace {

/// What `in_` and `out` return. `touched` may be None.
struct Declared {
  nb::object passed;
  nb::object touched;
  bool writes = false;
};

struct PyProfile {
  PlacePtr place;
  Profile profile;
};

/// The kind of a value that states its type, as a NumPy scalar does.
detail::Kind kind_of(const Py_buffer& value) {
  std::string_view type = value.format;
  type.remove_prefix(std::min(type.find_first_not_of("@=<"), type.size()));
  if (value.ndim > 0 || type.size() != 1) return detail::Kind::other;
  if (type == "f" || type == "d") return detail::Kind::floating;
  return type.find_first_of("?bBhHiIlLqQ") == 0 ? detail::Kind::integer : detail::Kind::other;
}

/// Converts the arguments of one launch. They point into this, and into the caller's objects.
class Arguments {
 public:
  Arguments(const PlacePtr& place, Ordering& ordering, const nb::args& given)
      : place_(place), ordering_(ordering), numbers_(given.size()) {
    try {
      for (const nb::handle one : given) all_.push_back(convert(one));
    } catch (const Error& error) {
      raise(error.code(), "launch: argument {}: {}", all_.size() + 1, error.what());
    }
  }

  [[nodiscard]] std::span<const detail::Argument> all() const { return {all_.data(), all_.size()}; }

 private:
  detail::Argument convert(nb::handle given) {
    PyObject* const object = given.ptr();
    if (instance<PyBuffer>(given) != nullptr) return memory(given, true, true);
    if (PyFloat_CheckExact(object))
      return number(detail::any_floating, std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(object)));
    if (PyLong_Check(object)) return integer(given);
    if (given.is_none()) return number(detail::Kind::pointer, 0);
    if (const Declared* use = instance<Declared>(given)) {
      detail::Argument argument = memory(use->passed, !use->writes, use->writes);
      if (use->touched.is_none()) return argument;
      if (argument.kind == detail::Kind::other || argument.kind == detail::Kind::array ||
          !argument.touched->contiguous())
        raise(Errc::invalid_argument, "only a contiguous buffer or array is passed with a view");
      argument.kind = detail::Kind::pointer;
      argument.touched =
          &views_.emplace_front(operand(use->touched, place_, Use::read, ordering_).buffer);
      return argument;
    }
    if (instance<PyTensor>(given) != nullptr || instance<PyTensorMap>(given) != nullptr ||
        has_dlpack(given) || has_only_cuda_array_interface(given))
      return memory(given, true, true);
    const Py_buffer& bytes =
        *PyMemoryView_GET_BUFFER(values_.emplace_front(memory_of(given)).ptr());
    if (bytes.ndim > 0 && !PyBytes_Check(object) &&
        !nb::isinstance(given, package("ctypes", "Array")))
      return memory(given, true, true);
    return {
        .kind = kind_of(bytes), .size = static_cast<std::size_t>(bytes.len), .value = bytes.buf};
  }

  detail::Argument number(detail::Kind kind, std::uint64_t bits) {
    return {.kind = kind, .size = sizeof bits, .value = &(numbers_[all_.size()] = bits)};
  }

  detail::Argument integer(nb::handle given) {
    int overflow = 0;
    const long long value = PyLong_AsLongLongAndOverflow(given.ptr(), &overflow);
    if (overflow == 0) return number(detail::any_integer, static_cast<std::uint64_t>(value));
    std::uint64_t large = 0;
    if (!nb::try_cast(given, large))
      raise(Errc::invalid_argument, "the integer does not fit in 64 bits; pass its bytes");
    return number(detail::Kind::integer, large);
  }

  detail::Argument memory(nb::handle given, bool reads, bool writes) {
    detail::Argument argument;
    const Traits* traits = nullptr;
    if (const PyBuffer* buffer = instance<PyBuffer>(given)) {
      argument = detail::argument(buffer->buffer);
      traits = &buffer->traits;
    } else if (const PyTensor* tensor = instance<PyTensor>(given)) {
      argument = detail::argument(tensor->tensor);
      traits = &tensor->traits;
    } else if (const PyTensorMap* map = instance<PyTensorMap>(given)) {
      argument = detail::argument(map->map);
      traits = &map->traits;
    } else {
      const PyTensor& array = arrays_.emplace_front(import_array(given, place_));
      argument = detail::argument(array.tensor);
      argument.kind = detail::any_array;
      traits = &array.traits;
    }
    if (writes) check_writable(*traits);
    ordering_.follow(*traits, *place_);
    if (argument.kind != detail::Kind::other) argument.element = traits->manifest.element;
    argument.reads = reads;
    argument.writes = writes;
    return argument;
  }

  const PlacePtr& place_;
  Ordering& ordering_;
  boost::container::small_vector<detail::Argument, 16> all_;
  boost::container::small_vector<std::uint64_t, 16> numbers_;
  std::forward_list<PyTensor> arrays_;
  std::forward_list<Buffer> views_;
  std::forward_list<nb::object> values_;
};

PyFuture launch_kernel(const PyDevice& self, const PyKernel& handle, nb::handle grid, Shape shape,
                       const nb::args& given, nb::handle stream) {
  if (handle.module->empty())
    raise(Errc::shutting_down,
          "launch: the kernel's runtime has been closed; compile it in another");
  const Kernel kernel = (*handle.module)[handle.index];  // Another thread may close it.
  Ordering ordering = begin_call(*self.place, stream);
  const Arguments arguments(self.place, ordering, given);
  const Buffer sizes =
      grid.is_valid() ? operand(grid, self.place, Use::read, ordering).buffer : Buffer();
  shape.stream = ordering.start();
  return submit(self.place, ordering, [&] {
    return detail::Handles::launch(self.place->device, kernel, grid.is_valid() ? &sizes : nullptr,
                                   shape, arguments.all());
  });
}

Dim3 extent_from(nb::handle given) {
  if (std::uint64_t one = 0; nb::try_cast(given, one)) return one;
  std::vector<std::uint64_t> sizes;
  if (!nb::try_cast(given, sizes) || sizes.empty() || sizes.size() > 3)
    raise(Errc::invalid_argument, "Shape: {} is no extent; give one to three sizes",
          nb::repr(given).c_str());
  sizes.resize(3, 1);
  return {sizes[0], sizes[1], sizes[2]};
}

std::string shape_repr(nb::handle self) {
  return nb::str(
             "peerlane.Shape({0.grid}, {0.block}, shared_bytes={0.shared_bytes}, "
             "cluster={0.cluster}, cooperative={0.cooperative}, programmatic={0.programmatic})")
      .format(self)
      .c_str();
}

std::string declared_repr(const Declared& self) {
  return fmt::format(
      "peerlane.{}({}{})", self.writes ? "out" : "in_", nb::repr(self.passed).c_str(),
      self.touched.is_none() ? "" : fmt::format(", {}", nb::repr(self.touched).c_str()));
}

void bind_shape(nb::module_& module) {
  nb::class_<Shape> shape(module, "Shape", nb::is_final());
  shape
      .def(
          "__init__",
          [](Shape* self, nb::handle grid, nb::handle block, std::uint64_t shared_bytes,
             nb::handle cluster, bool cooperative, bool programmatic) {
            new (self) Shape{extent_from(grid),    extent_from(block), shared_bytes, {},
                             extent_from(cluster), cooperative,        programmatic};
          },
          "grid"_a = 1, "block"_a = 1, nb::kw_only(), "shared_bytes"_a = 0, "cluster"_a = 1,
          "cooperative"_a = false, "programmatic"_a = false)
      .def("__repr__", shape_repr)
      .def_rw("shared_bytes", &Shape::shared_bytes)
      .def_rw("cooperative", &Shape::cooperative)
      .def_rw("programmatic", &Shape::programmatic);
  for (const auto& field : {std::pair{"grid", &Shape::grid}, std::pair{"block", &Shape::block},
                            std::pair{"cluster", &Shape::cluster}}) {
    shape.def_prop_ro(field.first, [member = field.second](const Shape& self) {
      return nb::make_tuple((self.*member).x, (self.*member).y, (self.*member).z);
    });
  }
  module.def("elementwise", elementwise, "count"_a)
      .def("reduction", reduction, "count"_a)
      .def("rowwise", rowwise, "rows"_a, "columns"_a)
      .def("tiled", tiled, "rows"_a, "columns"_a)
      .def("axis_reduction", axis_reduction, "outer"_a, "inner"_a);
}

}  // namespace

void bind_launch(nb::module_& module, nb::class_<PyDevice>& device) {
  bind_shape(module);
  nb::class_<Declared>(module, "_Declared", nb::is_final()).def("__repr__", declared_repr);
  for (const bool writes : {false, true}) {
    module.def(
        writes ? "out" : "in_",
        [writes](nb::object passed, nb::object view) {
          return Declared{std::move(passed), std::move(view), writes};
        },
        "passed"_a, "view"_a = nb::none());
  }
  nb::class_<PyProfile>(module, "Profile", nb::is_final())
      .def("__repr__", [](const PyProfile& self) { return repr_on("Profile", self); })
      .def("end", [](const PyProfile& self) {
        return PyFuture(self.place, unlocked([&] { return self.profile.end(); }));
      });
  device
      .def(
          "launch",
          [](const PyDevice& self, const PyKernel& kernel, const Shape& shape, const nb::args& args,
             nb::handle stream) { return launch_kernel(self, kernel, {}, shape, args, stream); },
          "kernel"_a, "shape"_a, "args"_a, "stream"_a = nb::none())
      .def("launch_indirect", launch_kernel, "kernel"_a, "grid"_a, "shape"_a, "args"_a,
           "stream"_a = nb::none())
      .def("start_profile", [](const PyDevice& self) {
        begin_call(*self.place);
        return PyProfile{self.place, unlocked([&] { return self.place->device.start_profile(); })};
      });
}

}  // namespace peerlane::python
