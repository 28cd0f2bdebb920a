// Scattered blocks and rows on the bare driver.
#include <array>

#include "tools/bench/baseline_driver.hpp"

namespace peerlane::bench {
namespace {

using namespace backend::cuda;

const KernelSource gather{.source = R"(
  __global__ void gather(uint4* __restrict__ to, const uint4* __restrict__ from, const uint2* table, unsigned words) {
    const uint2 pair = table[blockIdx.x];
    for (unsigned i = threadIdx.x; i < words; i += blockDim.x)
      to[size_t(pair.x) * words + i] = from[size_t(pair.y) * words + i];
  })",
                          .entry = "gather"};

/// Its context stays current while it lives.
struct Bare {
  Bare(const Buffer& source, const Buffer& target) : fences(source, target) {}

  Fences fences;
  Scope scope{fences.from};
};

/// One upload of a table that lies ready in pinned memory, and one kernel.
ViewBaseline kernel_baseline(const std::shared_ptr<Bare>& bare, const Buffer& source,
                             std::uint64_t block_bytes, const BlockLists& lists) {
  const Buffer pinned = source.device().allocate(8 * lists.to.size(), {.pinned = true});
  const auto prepare = [pinned, &lists] {
    auto* entry = static_cast<std::uint32_t*>(pinned.address());
    for (std::size_t i = 0; i < lists.to.size(); ++i) {
      *entry++ = static_cast<std::uint32_t>(lists.to[i]);
      *entry++ = static_cast<std::uint32_t>(lists.from[i]);
    }
  };
  const auto move = [bare, pinned, kernel = std::make_shared<BareKernel>(gather, source),
                     table = source.device().allocate(pinned.size()), block_bytes] {
    CUstream stream = bare->fences.copier.get();
    Address place = address_of(table.address());
    auto words = static_cast<unsigned>(block_bytes / 16);
    std::array<void*, 4> arguments{&bare->fences.target, &bare->fences.source, &place, &words};
    PEERLANE_CU(cuMemcpyHtoDAsync, place, pinned.address(), pinned.size(), stream);
    PEERLANE_CU(cuLaunchKernel, kernel->function, static_cast<unsigned>(pinned.size() / 8), 1, 1,
                std::clamp(words, 32U, 256U), 1, 1, 0, stream, arguments.data(), nullptr);
    PEERLANE_CU(cuStreamSynchronize, stream);
  };
  return {"kernel and its table", prepare, move};
}

#if CUDA_VERSION >= 13000
ViewBaseline batch_baseline(const std::shared_ptr<Bare>& bare, std::uint64_t block_bytes,
                            const BlockLists& lists) {
  struct Arrays {
    std::vector<CUdeviceptr> to;
    std::vector<CUdeviceptr> from;
    std::vector<std::size_t> sizes;
  };
  const auto batch =
      reinterpret_cast<PFN_cuMemcpyBatchAsync_v13000>(driver().find("cuMemcpyBatchAsync", 13000));
  const auto arrays = std::make_shared<Arrays>();
  const auto prepare = [bare, arrays, block_bytes, &lists] {
    *arrays = {{}, {}, std::vector<std::size_t>(lists.to.size(), block_bytes)};
    for (const std::uint64_t index : lists.to)
      arrays->to.push_back(bare->fences.target + index * block_bytes);
    for (const std::uint64_t index : lists.from)
      arrays->from.push_back(bare->fences.source + index * block_bytes);
  };
  const auto move = [bare, arrays, batch] {
    CUmemcpyAttributes attributes{};
    attributes.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
    std::size_t first = 0;
    check(batch(arrays->to.data(), arrays->from.data(), arrays->sizes.data(), arrays->sizes.size(),
                &attributes, &first, 1, bare->fences.copier.get()),
          "cuMemcpyBatchAsync");
    PEERLANE_CU(cuStreamSynchronize, bare->fences.copier.get());
  };
  return {"cuMemcpyBatchAsync", prepare, move};
}
#endif

}  // namespace

std::vector<ViewBaseline> cuda_blocks_baselines(const Buffer& source, const Buffer& target,
                                                std::uint64_t block_bytes,
                                                const BlockLists& lists) {
  const auto bare = std::make_shared<Bare>(source, target);
  std::vector<ViewBaseline> baselines{kernel_baseline(bare, source, block_bytes, lists)};
#if CUDA_VERSION >= 13000
  attempt([&] {
    baselines.push_back(batch_baseline(bare, block_bytes, lists));
  });  // An older driver lacks it.
#endif
  return baselines;
}

ViewBaseline cuda_rows_baseline(const Buffer& source, const Buffer& target, std::uint64_t width,
                                std::uint64_t count) {
  const auto bare = std::make_shared<Bare>(source, target);
  const auto copy =
      reinterpret_cast<PFN_cuMemcpy2DAsync_v3020>(driver().find("cuMemcpy2DAsync", 3020));
  CUDA_MEMCPY2D rows{};
  rows.srcMemoryType = rows.dstMemoryType = CU_MEMORYTYPE_DEVICE;
  rows.srcDevice = bare->fences.source;
  rows.dstDevice = bare->fences.target;
  rows.srcPitch = source.size() / count;
  rows.dstPitch = target.size() / count;
  rows.WidthInBytes = width;
  rows.Height = count;
  return {"fenced cuMemcpy2DAsync", [] {},
          [bare, copy, rows] {
            bare->fences.around(
                [&](CUstream stream) { check(copy(&rows, stream), "cuMemcpy2DAsync"); });
            bare->fences.wait();
          }};
}

}  // namespace peerlane::bench
