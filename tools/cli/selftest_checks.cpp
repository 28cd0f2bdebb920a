#include "tools/cli/selftest_checks.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include "base/failure.hpp"

namespace peerlane::cli {
namespace {

constexpr auto half_timeout = std::chrono::seconds(15);
constexpr std::byte poison{0xa5};

/// Equal runs of bytes, by their places in a buffer.
struct Runs {
  std::uint64_t bytes = 0;
  std::vector<std::uint64_t> places;
};

Runs rows(std::uint64_t count, std::uint64_t bytes, std::uint64_t stride, std::uint64_t origin) {
  Runs runs{bytes, {}};
  for (std::uint64_t i = 0; i < count; ++i) runs.places.push_back(origin + i * stride);
  return runs;
}

/// A source of noise and a poisoned target, with what the target should come to hold.
class Trial {
 public:
  Trial(const RouteEnd& from, const RouteEnd& to, std::uint64_t bytes, std::uint64_t seed)
      : source(from.device.allocate(bytes)),
        target(to.device.allocate(bytes)),
        sent_(bytes),
        expected_(bytes, poison) {
    for (std::uint64_t i = 0; i < bytes; ++i)
      sent_[i] = static_cast<std::byte>((i + (seed << 32)) * 0x9e3779b97f4a7c15 >> 56);
    from.device.write(source, sent_);
    to.device.fill(target, poison);
  }

  void expect(const Runs& from, const Runs& to) {
    for (std::size_t i = 0; i < from.places.size(); ++i)
      std::copy_n(&sent_[from.places[i]], from.bytes, &expected_[to.places[i]]);
  }

  void check(const char* what) const {
    const Bytes found = target.device().read(target).get();
    const auto [wanted, got] = std::mismatch(expected_.begin(), expected_.end(), found.data());
    if (wanted != expected_.end())
      raise(Errc::dependency_failed, "WRONG BYTES in {}: byte {} of {} is {:#04x}, not {:#04x}",
            what, wanted - expected_.begin(), expected_.size(), std::to_integer<int>(*got),
            std::to_integer<int>(*wanted));
  }

  const Buffer source;
  const Buffer target;

 private:
  std::vector<std::byte> sent_;
  std::vector<std::byte> expected_;
};

}  // namespace

void check_kernel(const Device& device) {
  const Kernel triple = device.compile({.source = R"(
      __global__ void triple(unsigned* x, size_t count) {
        const size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
        if (i < count) x[i] *= 3;
      })",
                                        .entry = "triple"});
  std::vector<unsigned> numbers(10'001);
  std::iota(numbers.begin(), numbers.end(), 1U);
  const Buffer x = device.allocate(numbers.size() * sizeof(unsigned));
  device.write(x, std::as_bytes(std::span(numbers)));
  device.launch(triple, elementwise(numbers.size()), x, numbers.size());
  const auto found = device.read(x).get().as<unsigned>();
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    if (found[i] != 3 * numbers[i])
      raise(Errc::dependency_failed, "WRONG BYTES from a kernel: element {} is {}, not {}", i,
            found[i], 3 * numbers[i]);
  }
}

Report check_route(const RouteEnd& from, const RouteEnd& to, Route route, std::uint64_t& next_id) {
  std::vector<Transfer> halves;
  const auto post = [&](const Buffer& source, const Buffer& target) {
    halves.push_back(from.device.send(
        next_id, source, {.peer = from.peer, .timeout = half_timeout, .route = route}));
    halves.push_back(to.device.receive(next_id++, target,
                                       {.peer = to.peer, .timeout = half_timeout, .route = route}));
  };
  const auto finish = [&](const Trial& trial, const char* what) {
    from.device.fill(trial.source, std::byte{0});
    Report report;
    for (const Transfer& half : std::exchange(halves, {})) report = half.get();
    trial.check(what);
    return report;
  };

  Trial flood(from, to, 64 << 10, next_id);
  for (std::uint64_t i = 0; i < 32; ++i) {
    const std::uint64_t bytes = 1 + i * 61;
    post(flood.source.slice(i * 2048 + 1, bytes), flood.target.slice(i * 2047, bytes));
    flood.expect({bytes, {i * 2048 + 1}}, {bytes, {i * 2047}});
  }
  finish(flood, "small transfers");

  Trial strided(from, to, 1 << 20, next_id);
  post(strided.source.strided({4000}, {256}, 48, 16), strided.target.strided({4000}, {80}, 48, 8));
  strided.expect(rows(4000, 48, 256, 16), rows(4000, 48, 80, 8));
  finish(strided, "rows");

  Trial blocks(from, to, 1 << 20, next_id);
  std::vector<std::uint64_t> indices(1024);
  std::iota(indices.begin(), indices.end(), 0);
  std::shuffle(indices.begin(), indices.end(), std::mt19937_64(next_id));
  indices.resize(512);
  post(blocks.source.slice(0, 512 << 10), blocks.target.blocks(1024, indices));
  for (std::uint64_t& index : indices) index *= 1024;
  blocks.expect(rows(512, 1024, 1024, 0), {1024, indices});
  finish(blocks, "blocks");

  constexpr std::uint64_t large = (9 << 20) + 3;  // More than one staged chunk.
  Trial whole(from, to, large + 64, next_id);
  post(whole.source.slice(5, large), whole.target.slice(32, large));
  whole.expect({large, {5}}, {large, {32}});
  return finish(whole, "a large transfer");
}

}  // namespace peerlane::cli
