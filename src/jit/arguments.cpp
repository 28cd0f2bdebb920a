#include "jit/arguments.hpp"
#include "base/binding.hpp"
#include "views/manifest.hpp"
#include "views/views.hpp"

#include <bit>
#include <cstring>
#include <limits>

namespace peerlane::jit {
namespace {

using backend::ArrayType;
using detail::Kind;
using detail::Operand;

const char* name_of(Kind kind) {
  switch (kind) {
    case Kind::pointer: return "a pointer";
    case Kind::floating: return "a floating-point number";
    case Kind::integer: return "an integer";
    case Kind::array: return "a Tensor";
    default: return "a value";
  }
}

/// An integer may stand for a pointer, as a `CUdeviceptr` does, and a struct for anything.
bool fits(Kind given, Kind wanted) {
  return given == wanted || given == Kind::other || wanted == Kind::other ||
         (given == Kind::integer && wanted == Kind::pointer);
}

/// `index` counts from 0.
void check_element(std::size_t index, Element given, const backend::Parameter& parameter) {
  const Element wanted = parameter.element();
  if (given == wanted || matches(given, wanted)) return;
  raise(Errc::invalid_argument,
        "argument {} is an array of {}, but the kernel takes {}; convert it, or pass a view of its "
        "bytes",
        index + 1, peerlane::name_of(given), peerlane::name_of(wanted));
}

bool is_checked(const backend::Parameter& parameter) {
  return parameter.kind() == Kind::array && ArrayType(parameter.type).checked;
}

/// The element whose indices are all 0.
Address origin_of(const Operand& tensor) {
  return tensor.touched.extent.empty() ? tensor.passed.begin
                                       : tensor.touched.selection().rows_at(0).begin;
}

void check_tensor(const Operand& given, ArrayType type) {
  if (given.kind != Kind::array || given.tensor->shape.size() != type.rank) {
    raise(Errc::invalid_argument,
          "the kernel takes a Tensor of {} dimensions, not {}; make one with pl::tensor()",
          type.rank,
          given.kind == Kind::array ? fmt::format("of {}", given.tensor->shape.size())
                                    : name_of(given.kind));
  }
  const std::uint64_t bytes = given.touched.extent.size();
  std::uint64_t wanted = type.element_bytes;
  for (const std::uint64_t size : given.tensor->shape) wanted *= size;
  if (wanted != bytes) {
    raise(Errc::invalid_argument,
          "its view has {} bytes, but its shape in the kernel's elements of {} has {}; check the "
          "type",
          bytes, type.element_bytes, wanted);
  }
  const Selection view = strided_view({given.passed}, given.tensor->shape, given.tensor->strides,
                                      type.element_bytes, origin_of(given) - given.passed.begin, 0);
  const Extent reach = view.pattern ? bounds_of(*view.pattern) : view.range;
  const Selection touched = given.touched.selection();
  if (bytes > 0 && (view.range != touched.range ||
                    (view.pattern && (!touched.pattern ||
                                      view.pattern->dimensions != touched.pattern->dimensions)))) {
    raise(Errc::invalid_argument,
          "its shape and strides are not those of its view; make it with pl::tensor()");
  }
  for (const std::int64_t stride : given.tensor->strides) {
    if (stride % type.element_bytes == 0) continue;
    raise(Errc::invalid_argument, "a stride is {} bytes; give a multiple of an element's {}",
          stride, type.element_bytes);
  }
  if (const std::uint64_t max = std::max(bytes, reach.size()) / type.element_bytes;
      type.index_bytes == 4 && max > std::numeric_limits<std::int32_t>::max()) {
    raise(Errc::invalid_argument,
          "it spans {} elements, and 32-bit indices reach 2147483647; use 64-bit ones", max);
  }
}

void pack_array(const Operand& given, ArrayType type, std::byte* place) {
  const Address first = type.rank == 0 ? given.passed.begin : origin_of(given);
  std::memcpy(place, &first, sizeof first);
  place += type.checked ? 16 : 8;
  const auto put = [&](std::int64_t number) {
    if (type.index_bytes == 4 && number != static_cast<std::int32_t>(number))
      raise(Errc::invalid_argument,
            "a length or stride is {}, and 32-bit indices reach 2147483647; use 64-bit ones",
            number);
    std::memcpy(place, &number, type.index_bytes);
    place += type.index_bytes;
  };

  if (type.rank > 0) {
    check_tensor(given, type);
    for (const std::uint64_t size : given.tensor->shape) put(static_cast<std::int64_t>(size));
    for (const std::int64_t stride : given.tensor->strides) put(stride / type.element_bytes);
  } else if (given.kind != Kind::pointer || given.value != nullptr) {
    raise(Errc::invalid_argument, "the kernel takes a Span, and this is {}; pass a Buffer",
          name_of(given.kind));
  } else if (given.passed.size() % type.element_bytes != 0) {
    raise(Errc::invalid_argument, "its {} bytes are not whole elements of {}; slice it",
          given.passed.size(), type.element_bytes);
  } else {
    put(static_cast<std::int64_t>(given.passed.size() / type.element_bytes));
  }
  if (first % type.alignment != 0 && !given.touched.extent.empty())
    raise(Errc::invalid_argument,
          "it starts at {:#x}, and its elements need a multiple of {}; move it", first,
          type.alignment);
}

bool is_untyped(Kind kind) {
  return kind == detail::any_integer || kind == detail::any_floating || kind == detail::any_array;
}

/// Gives an untyped argument the parameter's type, if it can have it. The last two hold a new
/// value.
Operand typed_for(const backend::Parameter& wanted, Operand given, float& narrow, double& wide) {
  if (given.kind == detail::any_array) {
    if (wanted.kind() == Kind::array && ArrayType(wanted.type).rank > 0) {
      given.kind = Kind::array;
    } else if (given.touched.layout == nullptr) {
      given.kind = Kind::pointer;
    } else {
      raise(Errc::invalid_argument,
            "the array is not contiguous, and the kernel takes no TensorSpan there; pass a "
            "contiguous one");
    }
    return given;
  }

  const bool whole = given.kind == detail::any_integer;
  std::int64_t integer = 0;
  std::memcpy(&integer, given.value, sizeof integer);
  if (wanted.is_struct())
    raise(Errc::invalid_argument,
          "the parameter is a struct, as __half is, and takes no plain number; pass its bytes");
  if (wanted.is_bool() && (!whole || (integer != 0 && integer != 1)))
    raise(Errc::invalid_argument, "the parameter is a bool; pass a truth value, 0 or 1");
  if (whole && wanted.kind() == Kind::pointer)
    raise(Errc::invalid_argument,
          "the parameter is a pointer, and {} is a number; pass an array or a buffer, or an "
          "address as bytes",
          integer);
  if (whole && wanted.kind() != Kind::floating) {
    given.kind = Kind::integer;
    if (wanted.size >= sizeof integer) return given;
    const std::int64_t values = std::int64_t{1} << wanted.size * 8;
    if (integer >= values || integer < -values / 2)
      raise(Errc::invalid_argument, "{} does not fit in the parameter's {} bytes; widen that",
            integer, wanted.size);
    given.size = wanted.size;  // The low bytes come first.
    return given;
  }
  wide = whole ? static_cast<double>(integer) : std::bit_cast<double>(integer);
  narrow = static_cast<float>(wide);
  given.kind = Kind::floating;
  given.value = &wide;
  if (wanted.size == sizeof narrow) {
    given.value = &narrow;
    given.size = sizeof narrow;
  }
  return given;
}

}  // namespace

bool pack_arguments(std::span<const Operand> operands, const backend::Function& function,
                    std::byte* packed) {
  if (operands.size() != function.parameters.size()) {
    raise(Errc::invalid_argument, "the kernel takes {} arguments, but was given {}; pass each one",
          function.parameters.size(), operands.size());
  }
  bool checked = false;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const backend::Parameter& wanted = function.parameters[i];
    if (operands[i].element.bytes != 0) check_element(i, operands[i].element, wanted);
    std::optional<Operand> typed;
    float narrow = 0;
    double wide = 0;
    if (is_untyped(operands[i].kind)) {
      if (const Failure failure =
              attempt([&] { typed = typed_for(wanted, operands[i], narrow, wide); }))
        raise(failure->code(), "argument {}: {}", i + 1, failure->what());
    }
    const Operand& given = typed ? *typed : operands[i];
    if (wanted.kind() == Kind::array) {
      if (const Failure failure =
              attempt([&] { pack_array(given, ArrayType(wanted.type), packed + wanted.offset); }))
        raise(failure->code(), "argument {}: {}", i + 1, failure->what());
      checked |= is_checked(wanted);
    } else if (given.kind == Kind::array) {
      raise(
          Errc::invalid_argument,
          "argument {} is a Tensor, but the kernel takes no TensorSpan there; pass its `.storage`",
          i + 1);
    } else if (given.size != wanted.size || !fits(given.kind, wanted.kind())) {
      raise(
          Errc::invalid_argument,
          "argument {} is {} of {} bytes, but the kernel takes {} of {}; check the order, or cast "
          "it to the parameter's type",
          i + 1, name_of(given.kind), given.size, name_of(wanted.kind()), wanted.size);
    } else {
      std::memcpy(packed + wanted.offset,
                  given.value != nullptr ? given.value : &given.passed.begin, given.size);
    }
  }
  return checked;
}

void attach(BoundsViolation* records, const backend::Function& function, std::byte* packed) {
  for (const backend::Parameter& parameter : function.parameters) {
    const Address record = address_of(new (records++) BoundsViolation);
    if (is_checked(parameter)) std::memcpy(packed + parameter.offset + 8, &record, sizeof record);
  }
}

Failure find_violation(const BoundsViolation* records, const backend::Function& function) {
  for (std::size_t i = 0; i < function.parameters.size(); ++i) {
    const BoundsViolation& record = records[i];
    if (record.happened == 0) continue;
    const bool is_tensor = ArrayType(function.parameters[i].type).rank > 0;
    return make_failure(Errc::invalid_argument,
                        "it used index {} in {}argument {}, whose length is {}; that access was "
                        "dropped, so fix the kernel or its shape",
                        record.index,
                        is_tensor ? fmt::format("dimension {} of ", record.dimension) : "", i + 1,
                        record.length);
  }
  return {};
}

}  // namespace peerlane::jit
