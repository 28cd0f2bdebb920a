#include "tools/bench/payload.hpp"

#include <algorithm>
#include <numeric>

#include "base/extent.hpp"

namespace peerlane::bench {
namespace {

// Each byte of data is odd, so it is neither zero nor the poison.
constexpr std::uint8_t poison = 0xaa;
constexpr const char* kernel_text = R"(
#include <peerlane/arguments.cuh>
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

__global__ void verify(const Word* words, Word count, Word seed, Word source_stride, Word stride, Word slot_bytes,
                       unsigned char poison, peerlane::Span<const Word> origins, Word* wrong) {
  const Word i = Word(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const Word slot = i * 8 / stride, place = i * 8 % stride, found = words[i];
  const Word origin = origins.size() > 0 ? origins[slot] : slot;
  if (origin == ~Word(0)) slot_bytes = 0;
  const Word expected = data((origin * source_stride + place) / 8, seed);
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

BlockLists draw_blocks(std::uint64_t count, std::mt19937_64& random) {
  BlockLists lists;
  for (std::vector<std::uint64_t>* list : {&lists.from, &lists.to}) {
    list->resize(2 * count);
    std::iota(list->begin(), list->end(), 0);
    std::shuffle(list->begin(), list->end(), random);
    list->resize(count);
  }
  return lists;
}

Slots::Slots(const Setup& setup, const PayloadKernels& kernels, std::uint64_t slot_bytes,
             std::uint64_t stride, std::uint64_t count, bool packs)
    : kernels_(kernels),
      from_(setup.from()),
      to_(setup.to()),
      options_{.route = setup.route},
      slot_bytes_(slot_bytes),
      stride_(stride),
      target_stride_(packs ? slot_bytes : stride),
      source_(from_.allocate(count * stride)),
      target_(to_.allocate(count * target_stride_)),
      wrong_(to_.allocate(sizeof(std::uint64_t))),
      origins_(to_.allocate(0)) {}

void Slots::expect(const BlockLists& lists) {
  std::vector origins(target_.size() / stride_, ~std::uint64_t{0});
  for (std::size_t i = 0; i < lists.to.size(); ++i) origins[lists.to[i]] = lists.from[i];
  origins_ = to_.allocate(std::as_bytes(std::span(origins)));
}

void Slots::renew() {
  const std::uint64_t words = source_.size() / 8;
  to_.fill(target_, poison);
  to_.fill(wrong_, std::uint64_t{0});
  from_.launch(kernels_.generate, elementwise(words), out(source_), words, ++seed_);
  to_.sync();
  from_.sync();
}

std::uint64_t Slots::count_wrong_bytes() const {
  const std::uint64_t words = target_.size() / 8;
  to_.launch(kernels_.verify, elementwise(words), in(target_), words, seed_, stride_,
             target_stride_, slot_bytes_, poison, in(origins_), wrong_);
  return to_.read(wrong_).get().as<std::uint64_t>()[0];
}

Payload::Payload(const Setup& setup, const PayloadKernels& kernels, std::uint64_t slot_bytes,
                 std::uint64_t slots)
    : Slots(setup, kernels, slot_bytes, round_up(slot_bytes, 256), slots),
      route_(move(source().slice(0, 1), target().slice(0, 1)).route),
      baseline_(copy_baseline(source(), target(), route_)) {
  for (std::uint64_t slot = 0; slot < slots; ++slot) {
    sources_.push_back(source().slice(offset(slot), slot_bytes));
    targets_.push_back(target().slice(offset(slot), slot_bytes));
  }
}

Result Payload::result(const char* name) const {
  return {.name = name,
          .bytes = slot_bytes(),
          .route = std::string(to_string(route_)),
          .baseline = baseline_->name()};
}

void Payload::burst(Result& result) {
  const auto all = [&] {
    for (std::uint64_t slot = 0; slot < slots(); ++slot) (void)post(slot);
    target().device().sync();
    source().device().sync();
  };
  result.wrong_bytes += checked([&] { result.own.add(time_of(all), slots()); });
}

void Payload::burst(Result& result, CopyBaseline& bare) {
  const auto all = [&] {
    for (std::uint64_t slot = 0; slot < slots(); ++slot) bare.copy(offset(slot), slot_bytes());
    bare.wait();
  };
  result.wrong_bytes += checked([&] {
    bare.prepare();
    result.bare.add(time_of(all), slots());
    for (std::uint64_t slot = 0; slot < slots(); ++slot) bare.deliver(offset(slot), slot_bytes());
  });
}

}  // namespace peerlane::bench
