#include "tests/support/kernels.hpp"

#include <atomic>

#include "tests/support/checks.hpp"

namespace test {

const std::string kernel_text = R"(
// Runs, not strides: on the CPU a stride would make these tests ten times slower.
#define EACH(i, count)                                                                     \
  const size_t run = (count - 1) / (size_t(gridDim.x) * blockDim.x) + 1;                   \
  const size_t first = (size_t(blockIdx.x) * blockDim.x + threadIdx.x) * run;              \
  for (size_t i = first, end = min(first + run, count); i < end; ++i)

__global__ void add(unsigned* x, unsigned value, size_t count) { EACH(i, count) x[i] += value; }

__global__ void assign(unsigned* to, const unsigned* from, size_t count) {
  EACH(i, count) to[i] = from[i];
}

__global__ void number(unsigned* x, unsigned seed, size_t count) { EACH(i, count) x[i] = seed + i; }

__global__ void verify(const unsigned* x, unsigned seed, size_t count, unsigned* wrong) {
  unsigned found = 0;
  EACH(i, count) found += x[i] != unsigned(seed + i);
  if (found != 0) atomicAdd(wrong, found);
}

// It gives up after some minutes, so that a crashed test cannot leave a GPU spinning.
__global__ void stall(volatile unsigned* flags, unsigned* x, unsigned value, size_t count) {
  flags[1] = 1;
  __threadfence_system();
  for (int i = 0; i < 1000000 && flags[0] == 0; ++i) __nanosleep(100000);
  EACH(i, count) x[i] += value;
}
)";

// Its address is this process's even behind a node, since the tests run that themselves.
Latch::Latch(const pl::Device& device)
    : device_(device),
      kernel_(compile(device, "stall")),
      flags_(device.allocate(2 * sizeof(unsigned), {.pinned = true})) {
  std::fill_n(flags(), 2, 0U);
}

Latch::~Latch() {
  open();
  if (stalled_.valid()) stalled_.wait_for(pl::forever);
}

unsigned* Latch::flags() const { return static_cast<unsigned*>(flags_.address()); }

pl::Future<void> Latch::stall(const pl::Buffer& x, unsigned value) {
  stalled_ = device_.launch(kernel_, {.block = 1}, flags(), x, value, x.size() / 4);
  REQUIRE(eventually([&] { return std::atomic_ref(flags()[1]).load() == 1; }));
  return stalled_;
}

void Latch::open() { std::atomic_ref(flags()[0]).store(1); }

}  // namespace test
