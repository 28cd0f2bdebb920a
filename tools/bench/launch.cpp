// Launches of a kernel that does almost nothing, each depending on the one before.
#include "tools/bench/baseline.hpp"
#include "tools/bench/cases.hpp"

namespace peerlane::bench {
namespace {

constexpr unsigned burst = 10'000;
constexpr unsigned singles = 200;

std::uint64_t differing_bytes(unsigned a, unsigned b) {
  std::uint64_t count = 0;
  for (unsigned difference = a ^ b; difference != 0; difference >>= 8)
    count += (difference & 0xff) != 0 ? 1 : 0;
  return count;
}

}  // namespace

void run_launch(const Setup& setup) {
  const KernelSource source{
      .source = "__global__ void add(unsigned* counter, unsigned value) { *counter += value; }",
      .entry = "add"};
  const Device device = setup.from();
  const Kernel kernel = device.compile(source);
  const Buffer counter = device.allocate(sizeof(unsigned));
  unsigned expected = 1;
  device.fill(counter, expected).get();
  const auto baseline = launch_baseline(source, counter);

  Result sustained{.name = "launch", .baseline = baseline->name()};
  Result call{.name = "launch_call", .baseline = baseline->name()};
  Result waited{.name = "launch_wait", .baseline = baseline->name()};
  unsigned value = 0x01010101;
  const auto check = [&](unsigned launches, Result& result) {
    const unsigned found = device.read(counter).get().as<unsigned>()[0];
    result.wrong_bytes += differing_bytes(found, expected + launches * value);
    expected = found;
    value += 2;
  };
  const auto time_burst = [&](Samples Result::*side, auto launch_all, auto wait) {
    const Clock::duration calls = time_of(launch_all);
    (sustained.*side).add(calls + time_of(wait), burst);
    (call.*side).add(calls, burst);
    check(burst, sustained);
  };

  repeat(setup.time_per_row, {&sustained, &call, &waited}, [&] {
    time_burst(
        &Result::own,
        [&] {
          for (unsigned i = 0; i < burst; ++i) device.launch(kernel, {}, counter, value);
        },
        [&] { device.sync(); });
    time_burst(
        &Result::bare, [&] { baseline->launch(value, burst); }, [&] { baseline->wait(); });
    for (unsigned i = 0; i < singles; ++i) {
      waited.own.add(time_of([&] { device.launch(kernel, {}, counter, value).get(); }));
    }
    for (unsigned i = 0; i < singles; ++i) {
      waited.bare.add(time_of([&] {
        baseline->launch(value, 1);
        baseline->wait();
      }));
    }
    check(2 * singles, waited);
  });
  call.wrong_bytes = sustained.wrong_bytes;
  for (const Result* result : {&sustained, &call, &waited}) setup.report(*result);
}

}  // namespace peerlane::bench
