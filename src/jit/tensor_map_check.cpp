#include "jit/tensor_map_check.hpp"

#include <fmt/format.h>
#include <algorithm>
#include <utility>

#include "base/failure.hpp"

namespace peerlane::jit {
namespace {

template <class... Args>
void require(bool holds, fmt::format_string<Args...> format, Args&&... args) {
  if (!holds) raise(Errc::invalid_argument, format, std::forward<Args>(args)...);
}

template <class Number>
void check_range(std::string_view what, Number value, std::int64_t min, std::int64_t max) {
  require(std::cmp_greater_equal(value, min) && std::cmp_less_equal(value, max),
          "{} is {}; give {} to {}", what, value, min, max);
}

template <class Number>
void check_list(const char* what, const std::vector<Number>& values, std::size_t count,
                std::int64_t min, std::int64_t max) {
  require(values.size() == count, "{} has {} entries; give {}", what, values.size(), count);
  for (std::size_t i = 0; i < count; ++i)
    check_range(fmt::format("{}[{}]", what, i), values[i], min, max);
}

template <class Option>
void check_option(const char* what, Option option, std::initializer_list<int> known) {
  const auto value = static_cast<int>(option);
  require(std::find(known.begin(), known.end(), value) != known.end(), "{} is {}; give one of {}",
          what, value, fmt::join(known, ", "));
}

std::uint64_t bits_of(MapType type) {
  using enum MapType;
  switch (type) {
    case packed_fp4: return 4;
    case u8:
    case i8:
    case fp4:
    case fp6:
    case fp8: return 8;
    case u16:
    case i16:
    case f16:
    case bf16: return 16;
    case u32:
    case i32:
    case tf32:
    case f32: return 32;
    case u64:
    case i64:
    case f64: return 64;
  }
  raise(Errc::invalid_argument, "the type is {}; give a MapType", static_cast<int>(type));
}

void check_options(const TensorMapSpec& spec) {
  check_option("interleave", spec.interleave, {0, 16, 32});
  check_option("swizzle", spec.swizzle, {0, 32, 64, 128});
  check_option("l2_promotion", spec.l2_promotion, {0, 64, 128, 256});
  check_option("fill", spec.fill, {0, 1});
  require(spec.interleave != Interleave::bytes32 || spec.swizzle == Swizzle::bytes32,
          "the swizzle is {}; an interleave of 32 needs one of 32", static_cast<int>(spec.swizzle));
  require(
      spec.fill == OutOfBounds::zero || (spec.type >= MapType::f16 && spec.type <= MapType::f64),
      "a NaN fill needs f16, bf16, tf32, f32 or f64; fill with zero");
}

/// Fills in the strides of a tensor without padding.
void check_layout(TensorMapSpec& spec, Extent buffer) {
  const std::size_t rank = spec.shape.size();
  const bool plain =
      spec.interleave == Interleave::none && std::holds_alternative<Tiled>(spec.format);
  check_range(plain ? "the rank" : "with interleave or im2col, the rank", rank, plain ? 1 : 3, 5);
  check_list("shape", spec.shape, rank, 1, std::int64_t{1} << 32);
  // With interleave, the device counts the innermost dimension in slices of that many bytes.
  const std::uint64_t row_bits =
      spec.shape.back() *
      std::max(bits_of(spec.type), 8 * static_cast<std::uint64_t>(spec.interleave));
  require(row_bits % 8 == 0, "the innermost size is {}; packed fp4 needs an even one",
          spec.shape.back());

  const std::uint64_t unit = spec.interleave == Interleave::bytes32 ? 32 : 16;
  require(buffer.begin % unit == 0, "the buffer starts at {:#x}; it needs a multiple of {}",
          buffer.begin, unit);
  constexpr std::int64_t longest = (std::int64_t{1} << 40) - 1;
  if (spec.strides.empty()) {
    spec.strides.resize(rank - 1);
    auto bytes = static_cast<std::int64_t>(row_bits / 8);
    for (std::size_t i = rank - 1; i-- > 0;) {
      spec.strides[i] = bytes;
      if (__builtin_mul_overflow(bytes, spec.shape[i], &bytes)) bytes = longest + 1;
    }
  }
  check_list("strides", spec.strides, rank - 1, 0, longest);

  __extension__ unsigned __int128 reach = row_bits / 8;
  for (std::size_t i = 0; i + 1 < rank; ++i) {
    const auto stride = static_cast<std::uint64_t>(spec.strides[i]);
    require(stride % unit == 0, "strides[{}] is {} bytes; pad it to a multiple of {}", i, stride,
            unit);
    reach += decltype(reach){stride} * (spec.shape[i] - 1);
  }
  require(
      reach <= buffer.size(),
      "the tensor reaches over {} bytes, and the buffer has {}; check the type, shape and strides",
      reach, buffer.size());

  if (spec.element_strides.empty()) spec.element_strides.assign(rank, 1);
  check_list("element_strides", spec.element_strides, rank, 1, 8);
  require(spec.interleave != Interleave::none || spec.element_strides.back() == 1,
          "the innermost element stride is {}, and without interleave the device would ignore it; "
          "give 1",
          spec.element_strides.back());
}

void check_corners(std::uint64_t size, int lower, int upper) {
  require(static_cast<std::int64_t>(size) + upper > lower,
          "corners of {} and {} leave no box in a dimension of {}; move them apart", lower, upper,
          size);
}

// Each returns the elements in the innermost dimension of what one copy moves.
std::uint32_t check_format(const TensorMapSpec& spec, const Tiled& tiled) {
  check_list("box", tiled.box, spec.shape.size(), 1, 256);
  return tiled.box.back();
}

std::uint32_t check_format(const TensorMapSpec& spec, const Im2col& format) {
  const std::size_t count = spec.shape.size() - 2;
  const std::int64_t reach = std::int64_t{1} << (16 / count - 1);  // They share 16 bits.
  check_list("lower_corner", format.lower_corner, count, -reach, reach - 1);
  check_list("upper_corner", format.upper_corner, count, -reach, reach - 1);
  for (std::size_t i = 0; i < count; ++i)
    check_corners(spec.shape[i + 1], format.lower_corner[i], format.upper_corner[i]);
  check_range("channels", format.channels, 1, 256);
  check_range("pixels", format.pixels, 1, 1024);
  return format.channels;
}

std::uint32_t check_format(const TensorMapSpec& spec, const WideIm2col& format) {
  check_range("lower_corner", format.lower_corner, -32768, 32767);
  check_range("upper_corner", format.upper_corner, -32768, 32767);
  check_corners(spec.shape[spec.shape.size() - 2], format.lower_corner, format.upper_corner);
  check_range("channels", format.channels, 1, 256);
  if (!format.w128) check_range("pixels", format.pixels, 1, 1024);
  check_option("with wide im2col, swizzle", spec.swizzle, {64, 128});
  return format.channels;
}

}  // namespace

TensorMapSpec check_tensor_map(TensorMapSpec spec, Extent buffer, const DeviceInfo& device) {
  check_options(spec);
  check_layout(spec, buffer);
  const std::uint64_t inner =
      std::visit([&](const auto& format) { return check_format(spec, format); }, spec.format);
  if (spec.interleave == Interleave::none) {
    const std::uint64_t bits = bits_of(spec.type);
    require(inner * bits % 128 == 0,
            "a copy's rows have {} elements; give a multiple of {}, which is 16 bytes", inner,
            128 / bits);
    const auto span = static_cast<std::uint64_t>(spec.swizzle);
    require(span == 0 || inner * bits <= 8 * span,
            "a copy's rows have {} bytes; this swizzle allows at most {}", inner * bits / 8, span);
  }

  const bool wide =
      spec.type == MapType::packed_fp4 || std::holds_alternative<WideIm2col>(spec.format);
  if (wide ? !device.features.wide_tensor_maps : !device.features.tensor_maps) {
    raise(Errc::unavailable, "{} is {}; {}", device.name, device.architecture,
          wide ? "wide im2col and packed fp4 need sm_100 and a driver of CUDA 12.8, or later"
               : "tensor maps need sm_90 or later");
  }
  return spec;
}

}  // namespace peerlane::jit
