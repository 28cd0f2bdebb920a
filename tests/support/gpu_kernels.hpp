// Kernels that only a real GPU runs. A unit test compiles them where there is none.
#pragma once

namespace test {

inline constexpr const char* gpu_kernel_text = R"(
#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <mma.h>
#include <peerlane/arguments.cuh>
namespace cg = cooperative_groups;

// Each block reports the number of the next block of its cluster, read from that one's shared memory.
__device__ void ask_neighbour(unsigned* out) {
  __shared__ unsigned number;
  const cg::cluster_group cluster = cg::this_cluster();
  number = blockIdx.y * gridDim.x + blockIdx.x;
  cluster.sync();
  out[number] = *cluster.map_shared_rank(&number, (cluster.block_rank() + 1) % cluster.num_blocks());
  cluster.sync();
}
__global__ void neighbour(unsigned* out) { ask_neighbour(out); }
__global__ void __cluster_dims__(2, 1, 1) paired(unsigned* out) { ask_neighbour(out); }

// Each block learns how many had arrived before the grid's barrier.
__global__ void census(unsigned* arrived, unsigned* out) {
  if (threadIdx.x == 0) atomicAdd(arrived, 1u);
  cg::this_grid().sync();
  out[blockIdx.x] = *(volatile unsigned*)arrived;
}

// x[0]: the second kernel has begun; x[1]: the first one saw that; x[2]: what the second read of it.
__global__ void primary(volatile unsigned* x) {
  cudaTriggerProgrammaticLaunchCompletion();
  for (int i = 0; i < 2000 && x[0] == 0; ++i) __nanosleep(10000);
  x[1] = x[0] + 10;
}
__global__ void secondary(volatile unsigned* x) {
  x[0] = 1;
  cudaGridDependencySynchronize();
  x[2] = x[1];
}

template <class In, class Sum, int M, int N>
__global__ void product(float* out) {
  using namespace nvcuda::wmma;
  __shared__ __align__(32) In a[M * 16], b[16 * N];
  __shared__ __align__(32) Sum c[M * N];
  for (int i = threadIdx.x; i < M * 16; i += 32) a[i] = In(float(i % 5));
  for (int i = threadIdx.x; i < 16 * N; i += 32) b[i] = In(float(i % 3));
  __syncwarp();
  fragment<matrix_a, M, N, 16, In, row_major> left;
  fragment<matrix_b, M, N, 16, In, row_major> right;
  fragment<accumulator, M, N, 16, Sum> sum;
  fill_fragment(sum, Sum(0.0f));
  load_matrix_sync(left, a, 16);
  load_matrix_sync(right, b, N);
  mma_sync(sum, left, right, sum);
  store_matrix_sync(c, sum, N, mem_row_major);
  __syncwarp();
  for (int i = threadIdx.x; i < M * N; i += 32) out[i] = float(c[i]);
}

// One thread loads `words` through a map, and copies them out as they lie in shared memory.
template <class Load>
__device__ void load_tile(peerlane::Span<unsigned> out, Load load) {
  __shared__ __align__(1024) unsigned tile[2048];
  __shared__ unsigned long long barrier;
  const unsigned at = __cvta_generic_to_shared(&barrier);
  asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(at) : "memory");
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(at), "r"(unsigned(4 * out.size())) : "memory");
  load(unsigned(__cvta_generic_to_shared(tile)), at);
  unsigned done = 0;
  for (int i = 0; i < 100000 && !done; ++i) {
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p;}" : "=r"(done) : "r"(at) : "memory");
    __nanosleep(100);
  }
  for (int i = 0; i < out.size(); ++i) out[i] = done ? tile[i] : 0xdeadu;
}
#define LOAD(shape) "cp.async.bulk.tensor." shape ".shared::cluster.global"
__global__ void tiled(char, const __grid_constant__ peerlane::TensorMap map, int row, int column, peerlane::Span<unsigned> out) {
  load_tile(out, [&](unsigned tile, unsigned barrier) {
    asm volatile(LOAD("2d") ".mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
                 ::"r"(tile), "l"(&map), "r"(barrier), "r"(column), "r"(row) : "memory");
  });
}
__global__ void sliced(const __grid_constant__ peerlane::TensorMap map, int slice, peerlane::Span<unsigned> out) {
  load_tile(out, [&](unsigned tile, unsigned barrier) {
    asm volatile(LOAD("3d") ".mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %4}], [%2];"
                 ::"r"(tile), "l"(&map), "r"(barrier), "r"(slice), "r"(0) : "memory");
  });
}
__global__ void im2col(const __grid_constant__ peerlane::TensorMap map, int h, int w, short tap_h, short tap_w, peerlane::Span<unsigned> out) {
  load_tile(out, [&](unsigned tile, unsigned barrier) {
    asm volatile(LOAD("4d") ".im2col.mbarrier::complete_tx::bytes [%0], [%1, {%7, %3, %4, %7}], [%2], {%5, %6};"
                 ::"r"(tile), "l"(&map), "r"(barrier), "r"(w), "r"(h), "h"(tap_w), "h"(tap_h), "r"(0) : "memory");
  });
}
)";

}  // namespace test
