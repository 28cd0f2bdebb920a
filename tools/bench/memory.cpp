// A pooled allocation with its release, and a write from pageable memory until it has settled.
#include <algorithm>
#include <functional>
#include <numeric>

#include "tools/bench/baseline.hpp"
#include "tools/bench/cases.hpp"

namespace peerlane::bench {
namespace {

void run_allocate(const Setup& setup) {
  constexpr std::uint64_t bytes = 1 << 20;
  constexpr unsigned own_calls = 1000;
  constexpr unsigned bare_calls = 20;
  const Device device = setup.from();
  const auto baseline = memory_baseline(device.allocate(1));
  Result result{.name = "allocate", .bytes = bytes, .baseline = baseline->allocator()};
  repeat(setup.time_per_row, {&result}, [&] {
    result.own.add(time_of([&] {
                     for (unsigned i = 0; i < own_calls; ++i) (void)device.allocate(bytes);
                   }),
                   own_calls);
    result.bare.add(time_of([&] {
                      for (unsigned i = 0; i < bare_calls; ++i) baseline->allocate_and_free(bytes);
                    }),
                    bare_calls);
  });
  setup.report(result);
}

void run_write(const Setup& setup, std::uint64_t bytes) {
  const Device device = setup.from();
  const Buffer target = device.allocate(bytes);
  const auto baseline = memory_baseline(target);
  std::vector<std::byte> data(bytes);
  for (std::uint64_t i = 0; i < bytes; ++i)
    data[i] = static_cast<std::byte>(i * 0x9e3779b97f4a7c15 >> 56 | 1);

  Result result{.name = "write", .bytes = bytes, .baseline = baseline->writer()};
  const auto checked = [&](Samples& samples, auto write) {
    device.fill(target, std::uint8_t{0xaa}).get();
    samples.add(time_of(write));
    const Bytes found = device.read(target).get();
    result.wrong_bytes += std::transform_reduce(
        data.begin(), data.end(), found.begin(), std::uint64_t{0}, std::plus<>(),
        [](std::byte a, std::byte b) { return a != b ? 1UL : 0UL; });
  };
  repeat(setup.time_per_row, {&result}, [&] {
    checked(result.own, [&] { device.write(target, data).get(); });
    checked(result.bare, [&] { baseline->write(data); });
  });
  setup.report(result);
}

}  // namespace

void run_memory(const Setup& setup) {
  run_allocate(setup);
  for (const std::uint64_t bytes : setup.sizes) run_write(setup, bytes);
}

}  // namespace peerlane::bench
