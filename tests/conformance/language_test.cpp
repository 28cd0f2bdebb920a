// CUDA C++ that must mean the same on every back end. The expected values come from plain loops.
#include <cmath>
#include <numeric>

#include "tests/support/rig.hpp"

namespace {

using namespace test;

const std::string language_text = R"(
__global__ void where(unsigned* out) {
  const unsigned block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  const unsigned thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  __syncthreads();
  out[block * blockDim.x * blockDim.y * blockDim.z + thread] =
      threadIdx.x + 10 * threadIdx.y + 100 * threadIdx.z + 1000 * blockIdx.x + 10000 * blockIdx.y + 100000 * blockIdx.z;
}

template <class T>
__device__ T* scratch() {
  extern __shared__ __align__(16) unsigned char bytes[];  // extern __shared__ in a comment[];
  return reinterpret_cast<T*>(bytes);
}

// Reverses each block's values through dynamic shared memory, and sums them through static.
__global__ void __launch_bounds__(1024) shared(int* x, int* sums) {
  __shared__ int partial[1024];
  extern __shared__ int same[];
  const unsigned t = threadIdx.x;
  scratch<int>()[t] = partial[t] = x[blockIdx.x * blockDim.x + t];
  __syncthreads();
  x[blockIdx.x * blockDim.x + t] = same[blockDim.x - 1 - t];
  for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
    if (t < half) partial[t] += partial[t + half];
    __syncthreads();
  }
  if (t == 0) sums[blockIdx.x] = partial[0];
}

__global__ void warp(unsigned* out) {
  const unsigned t = threadIdx.x, all = 0xffffffff;
  unsigned* mine = out + t * 12;
  mine[0] = __shfl_sync(all, t, 5);
  mine[1] = __shfl_sync(all, t, 11, 8);
  mine[2] = __shfl_up_sync(all, t, 3, 16);
  mine[3] = __shfl_down_sync(all, t, 3, 16);
  mine[4] = unsigned(__shfl_xor_sync(all, double(t), 9));
  mine[5] = __ballot_sync(all, t % 3 == 0);
  mine[6] = __any_sync(all, t == 40) + 2 * __all_sync(all, t < 32);
  mine[7] = t % 2 ? __shfl_xor_sync(0xaaaaaaaa, t, 2) : __shfl_sync(0x55555555, t, 0);
  mine[8] = __syncthreads_count(t % 5 == 0);
  mine[9] = !!__syncthreads_and(t < 63) + 2 * !!__syncthreads_or(t == 63);
  mine[10] = __match_any_sync(all, t / 4);
  if (t % 32 >= 16) return;
  mine[11] = __ballot_sync(0xffff, 1);
}

struct Totals { unsigned long long sum; int least, most; unsigned bits, wrapped, locked; float real; };
__global__ void atomics(Totals* totals) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  atomicAdd(&totals->sum, (unsigned long long)i << 20);
  atomicMin(&totals->least, 100 - int(i));
  atomicMax(&totals->most, int(i));
  atomicOr(&totals->bits, 1u << i % 20);
  atomicInc(&totals->wrapped, 999);
  atomicAdd(&totals->real, 0.5f);
  for (unsigned seen = 0, old; (old = atomicCAS(&totals->locked, seen, seen + 2)) != seen;) seen = old;
}

__global__ void math(float4* x) {
  const float4 v = x[0];
  x[0] = make_float4(sqrtf(v.x) + rsqrtf(v.y), expf(v.z) * tanh(v.w), pow(v.x, 2) + fmaxf(v.y, v.z),
                     min(v.x, v.w) + __popc(__float_as_uint(v.y)) + abs(-v.z) + max(-1, 2));
  x[1] = make_float4(__float2int_rn(v.w + 2), __float2uint_rd(-v.x), __float2int_rz(v.x * 1e9f) % 1000,
                     __byte_perm(0x04030201, 0, 0x4403));
}
)";

TEST_CASE_FIXTURE(Pair, "each thread of a 3-D grid knows where it is") {
  const pl::Buffer out = a.allocate(sizeof(unsigned) * 24 * 30);
  a.launch(a.compile({.source = language_text, .entry = "where"}),
           {.grid = {4, 3, 2}, .block = {5, 2, 3}}, pl::out(out));
  std::vector<unsigned> expected;
  for (unsigned block = 0; block < 24; ++block) {
    for (unsigned t = 0; t < 30; ++t) {
      expected.push_back(t % 5 + 10 * (t / 5 % 2) + 100 * (t / 10) + 1000 * (block % 4) +
                         10000 * (block / 4 % 3) + 100000 * (block / 12));
    }
  }
  CHECK(download<unsigned>(out) == expected);
}

TEST_CASE_FIXTURE(Pair, "barriers, with static and dynamic shared memory") {
  std::vector<int> values(37 * kib);
  std::iota(values.begin(), values.end(), -5000);
  const pl::Buffer x = upload(a, values);
  const pl::Buffer sums = a.allocate(37 * sizeof(int));
  a.launch(a.compile({.source = language_text, .entry = "shared"}),
           {.grid = 37, .block = 1024, .shared_bytes = 4096}, x, pl::out(sums));
  std::vector<int> expected;
  for (auto block = values.begin(); block != values.end(); block += 1024) {
    expected.push_back(std::accumulate(block, block + 1024, 0));
    std::reverse(block, block + 1024);
  }
  CHECK(download<int>(sums) == expected);
  CHECK(download<int>(x) == values);
}

TEST_CASE_FIXTURE(Pair, "warp shuffles and votes") {
  const pl::Buffer out = a.allocate(sizeof(unsigned) * 64 * 12);
  a.fill(out, 0);
  a.launch(a.compile({.source = language_text, .entry = "warp"}), {.block = 64}, out);
  std::vector<unsigned> expected;
  for (unsigned t = 0; t < 64; ++t) {
    const unsigned first = t / 32 * 32;
    expected.insert(
        expected.end(),
        {first + 5, t / 8 * 8 + 3, t % 16 >= 3 ? t - 3 : t, t % 16 < 13 ? t + 3 : t, t ^ 9,
         t < 32 ? 0x49249249U : 0x92492492U, t < 32 ? 2U : 1U, t % 2 == 1 ? t ^ 2 : first, 13, 2,
         0xfU << t % 32 / 4 * 4, t % 32 < 16 ? 0xffffU : 0});
  }
  CHECK(download<unsigned>(out) == expected);
}

TEST_CASE_FIXTURE(Pair, "atomics from many blocks") {
  struct Totals {
    std::uint64_t sum;
    int least, most;
    unsigned bits, wrapped, locked;
    float real;
  };
  const std::uint64_t n = 64 * 256;
  const pl::Buffer totals = upload(a, std::vector<Totals>(1));
  a.launch(a.compile({.source = language_text, .entry = "atomics"}), pl::elementwise(n), totals);
  const Totals found = download<Totals>(totals)[0];
  CHECK(found.sum == n * (n - 1) / 2 << 20);
  CHECK(found.least == 101 - int{n});
  CHECK(found.most == n - 1);
  CHECK(found.bits == 0xfffff);
  CHECK(found.wrapped == n % 1000);
  CHECK(found.locked == 2 * n);
  CHECK(found.real == n / 2);
}

TEST_CASE_FIXTURE(Pair, "vector types and the math library") {
  const pl::Buffer x = upload(a, std::vector{9.0F, 4.0F, 1.0F, 0.5F, 0.0F, 0.0F, 0.0F, 0.0F});
  a.launch(a.compile({.source = language_text, .entry = "math"}), {}, x);
  const std::vector<float> found = download<float>(x);
  CHECK(found[0] == doctest::Approx(3.5));
  CHECK(found[1] == doctest::Approx(std::exp(1.0) * std::tanh(0.5)));
  CHECK(found[2] == doctest::Approx(85));
  CHECK(found[3] == doctest::Approx(5.5));
  CHECK(std::vector(found.begin() + 4, found.end()) == std::vector<float>{2, 0, 647, 0x0104});
}

}  // namespace
