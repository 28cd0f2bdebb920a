#include "backend/cuda/tensor_map.hpp"

#include <algorithm>
#include <bit>

#include "backend/cuda/driver.hpp"

namespace peerlane::backend::cuda {
namespace {

// These two came with CUDA 12.8, so neither the headers nor the driver need have them.
constexpr int packed_fp4_type = 13;
using EncodeWide = CUresult (*)(CUtensorMap*, int, cuuint32_t, void*, const cuuint64_t*,
                                const cuuint64_t*, int, int, cuuint32_t, cuuint32_t,
                                const cuuint32_t*, CUtensorMapInterleave, int, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill);

CUtensorMapDataType type_of(MapType type) {
  switch (type) {
    case MapType::u16:
    case MapType::i16: return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case MapType::u32: return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    case MapType::i32: return CU_TENSOR_MAP_DATA_TYPE_INT32;
    case MapType::u64: return CU_TENSOR_MAP_DATA_TYPE_UINT64;
    case MapType::i64: return CU_TENSOR_MAP_DATA_TYPE_INT64;
    case MapType::f16: return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case MapType::bf16: return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case MapType::tf32: return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
    case MapType::f32: return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    case MapType::f64: return CU_TENSOR_MAP_DATA_TYPE_FLOAT64;
    case MapType::packed_fp4: return static_cast<CUtensorMapDataType>(packed_fp4_type);
    default: return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  }
}

/// The driver numbers each option's sizes from 1, doubling from `smallest` bytes.
template <class Theirs, class Ours>
Theirs option(Ours bytes, unsigned smallest) {
  return static_cast<Theirs>(std::bit_width(static_cast<unsigned>(bytes) / smallest));
}

template <class Theirs, class Ours>
std::array<Theirs, 5> innermost_first(const std::vector<Ours>& values) {
  std::array<Theirs, 5> reversed{};
  std::transform(values.rbegin(), values.rend(), reversed.begin(),
                 [](Ours value) { return static_cast<Theirs>(value); });
  return reversed;
}

}  // namespace

TensorMap::Encoded encode_tensor_map(Address start, const TensorMapSpec& spec) {
  const CUtensorMapDataType type = type_of(spec.type);
  const auto rank = static_cast<cuuint32_t>(spec.shape.size());
  const auto shape = innermost_first<cuuint64_t>(spec.shape);
  const auto strides = innermost_first<cuuint64_t>(spec.strides);
  const auto steps = innermost_first<cuuint32_t>(spec.element_strides);
  const auto interleave = option<CUtensorMapInterleave>(spec.interleave, 16);
  const auto swizzle = option<CUtensorMapSwizzle>(spec.swizzle, 32);
  const auto promotion = option<CUtensorMapL2promotion>(spec.l2_promotion, 64);
  const auto fill = spec.fill == OutOfBounds::nan
                        ? CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA
                        : CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;

  CUtensorMap map{};
  if (const auto* tiled = std::get_if<Tiled>(&spec.format)) {
    PEERLANE_CU(cuTensorMapEncodeTiled, &map, type, rank, pointer_to(start), shape.data(),
                strides.data(), innermost_first<cuuint32_t>(tiled->box).data(), steps.data(),
                interleave, swizzle, promotion, fill);
  } else if (const auto* pixels = std::get_if<Im2col>(&spec.format)) {
    PEERLANE_CU(cuTensorMapEncodeIm2col, &map, type, rank, pointer_to(start), shape.data(),
                strides.data(), innermost_first<int>(pixels->lower_corner).data(),
                innermost_first<int>(pixels->upper_corner).data(), pixels->channels, pixels->pixels,
                steps.data(), interleave, swizzle, promotion, fill);
  } else {
    const auto& wide = std::get<WideIm2col>(spec.format);
    const char* const name = "cuTensorMapEncodeIm2colWide";
    check(reinterpret_cast<EncodeWide>(driver().find(name, 12080))(
              &map, type, rank, pointer_to(start), shape.data(), strides.data(), wide.lower_corner,
              wide.upper_corner, wide.channels, wide.w128 ? 128 : wide.pixels, steps.data(),
              interleave, wide.w128 ? 1 : 0, swizzle, promotion, fill),
          name);
  }
  return std::bit_cast<TensorMap::Encoded>(map);
}

}  // namespace peerlane::backend::cuda
