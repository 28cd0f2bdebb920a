// A simulated tensor map is the tensor's address, and then as text all else that it was given.
#include <fmt/format.h>
#include <cstring>

#include "tests/support/sim/machine.hpp"

namespace sim {
namespace {

template <class T>
std::string list(const T* values, std::size_t count) {
  return fmt::format("{}", fmt::join(values, values + count, ","));
}

struct Common {
  int type;
  cuuint32_t rank;
  void* address;
  const cuuint64_t* shape;
  const cuuint64_t* strides;
  const cuuint32_t* steps;
  std::array<int, 4> options;
};

void encode(const Call& call, CUtensorMap* map, const Common& tensor, const std::string& format,
            int architecture) {
  if (architecture_of(call.context()->gpu) < (tensor.type > 12 ? 100 : architecture))
    call.violate("a tensor map that this GPU lacks");
  const peerlane::Address start = peerlane::address_of(tensor.address);
  if (peerlane::address_of(map) % 64 != 0 || start % 16 != 0 ||
      !reachable(call.context(), {start, start + 1}))
    call.violate("an address that a tensor map cannot have");
  const std::string text =
      fmt::format("type {} shape {} strides {} {} steps {} options {}", tensor.type,
                  list(tensor.shape, tensor.rank), list(tensor.strides, tensor.rank - 1), format,
                  list(tensor.steps, tensor.rank), fmt::join(tensor.options, ","));
  *map = {};
  map->opaque[0] = start;
  text.copy(reinterpret_cast<char*>(&map->opaque[1]), sizeof *map - 9);
}

void tiled(Call& call, CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
           const cuuint64_t* shape, const cuuint64_t* strides, const cuuint32_t* box,
           const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
           CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  encode(call, map,
         {type, rank, address, shape, strides, steps, {interleave, swizzle, promotion, fill}},
         "box " + list(box, rank), 90);
}

void im2col(Call& call, CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
            const cuuint64_t* shape, const cuuint64_t* strides, const int* lower, const int* upper,
            cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps,
            CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
            CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  encode(call, map,
         {type, rank, address, shape, strides, steps, {interleave, swizzle, promotion, fill}},
         fmt::format("im2col {} {} {}x{}", list(lower, rank - 2), list(upper, rank - 2), pixels,
                     channels),
         90);
}

#if CUDA_VERSION >= 12080
void wide(Call& call, CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
          const cuuint64_t* shape, const cuuint64_t* strides, int lower, int upper,
          cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps,
          CUtensorMapInterleave interleave, CUtensorMapIm2ColWideMode mode,
          CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
          CUtensorMapFloatOOBfill fill) {
  encode(call, map,
         {type, rank, address, shape, strides, steps, {interleave, swizzle, promotion, fill}},
         fmt::format("{} {} {} {}x{}", mode == CU_TENSOR_MAP_IM2COL_WIDE_MODE_W128 ? "w128" : "w",
                     lower, upper, pixels, channels),
         100);
}
#endif

}  // namespace

EntryPoints tensor_map_entry_points() {
  EntryPoints all{SIM_EXPORT(cuTensorMapEncodeTiled, 12000, tiled),
                  SIM_EXPORT(cuTensorMapEncodeIm2col, 12000, im2col)};
#if CUDA_VERSION >= 12080
  all.push_back(SIM_EXPORT(cuTensorMapEncodeIm2colWide, 12080, wide));
#endif
  return all;
}

}  // namespace sim
