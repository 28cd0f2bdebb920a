#include "tools/bench/payload.hpp"

#include "base/extent.hpp"

namespace peerlane::bench {
namespace {

// Each byte of data is odd, so it is neither zero nor the poison.
constexpr std::uint8_t poison = 0xaa;
constexpr const char* kernel_text = R"(
using Word = unsigned long long;

__device__ Word data(Word index, Word seed) {
  Word bits = (index + (seed << 40)) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 29) * 0xbf58476d1ce4e5b9;
  return (bits ^ bits >> 32) | 0x0101010101010101;
}

__global__ void generate(Word* words, Word count, Word seed) {
  const Word i = Word(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) words[i] = data(i, seed);
}

__global__ void verify(const Word* words, Word count, Word seed, Word stride, Word slot_bytes,
                       unsigned char poison, Word* wrong) {
  const Word i = Word(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const Word place = i * 8 % stride, expected = data(i, seed), found = words[i];
  if (place + 8 <= slot_bytes && found == expected) return;
  for (int byte = 0; byte < 8; ++byte) {
    const unsigned char right = place + byte < slot_bytes ? expected >> 8 * byte : poison;
    if ((unsigned char)(found >> 8 * byte) != right) atomicAdd(wrong, Word(1));
  }
}
)";

}  // namespace

PayloadKernels::PayloadKernels(const Device& device)
    : generate(device.compile({.source = kernel_text, .entry = "generate"})),
      verify(device.compile({.source = kernel_text, .entry = "verify"})) {}

Payload::Payload(const Setup& setup, const PayloadKernels& kernels, std::uint64_t slot_bytes,
                 std::uint64_t slots)
    : kernels_(kernels),
      from_(setup.from()),
      to_(setup.to()),
      options_{.route = setup.route},
      slot_bytes_(slot_bytes),
      stride_(round_up(slot_bytes, 256)),
      source_(from_.allocate(slots * stride_)),
      target_(to_.allocate(slots * stride_)),
      wrong_(to_.allocate(sizeof(std::uint64_t))),
      route_(setup.runtime.copy(source_.slice(0, 1), target_.slice(0, 1), options_).get().route),
      baseline_(copy_baseline(source_, target_, route_)) {
  for (std::uint64_t slot = 0; slot < slots; ++slot) {
    sources_.push_back(source_.slice(offset(slot), slot_bytes));
    targets_.push_back(target_.slice(offset(slot), slot_bytes));
  }
}

void Payload::renew() {
  const std::uint64_t words = source_.size() / 8;
  to_.fill(target_, poison);
  to_.fill(wrong_, std::uint64_t{0});
  from_.launch(kernels_.generate, elementwise(words), out(source_), words, ++seed_);
  to_.sync();
  from_.sync();
}

std::uint64_t Payload::count_wrong_bytes() const {
  const std::uint64_t words = target_.size() / 8;
  to_.launch(kernels_.verify, elementwise(words), in(target_), words, seed_, stride_, slot_bytes_,
             poison, wrong_);
  return to_.read(wrong_).get().as<std::uint64_t>()[0];
}

}  // namespace peerlane::bench
