// The cost of each waiting transfer, and of each piece of a view, among 100,000 and among 10,000.
#include <malloc.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "tools/bench/payload.hpp"

namespace peerlane::bench {
namespace {

constexpr std::uint64_t piece_bytes = 256;
constexpr std::uint64_t few = 10'000;
constexpr std::uint64_t many = 100'000;

double heap_bytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<double>(heap.uordblks + heap.hblkhd);
}

/// `round(setup, slots, count, at_peak)` moves all slots, and calls `at_peak` when it holds the
/// most.
template <class Round>
void compare(const Setup& setup, const char* name, Round round) {
  Result result{.name = name, .bytes = piece_bytes, .baseline = "the same among 10,000"};
  for (const std::uint64_t count : {few, many}) {
    // A runtime keeps memory for reuse, so only a new one's first round shows what it takes.
    const Runtime runtime({.devices = {setup.from().info().name, setup.to().info().name}});
    const Setup own{runtime, {}, setup.route, {}, {}, {}};
    const PayloadKernels kernels(own.from());
    Slots slots(own, kernels, piece_bytes, piece_bytes, count);
    result.route =
        to_string(slots.move(slots.source().slice(0, 1), slots.target().slice(0, 1)).route);
    Result measured{.name = name};
    repeat(setup.time_per_row, {&measured}, [&] {
      result.wrong_bytes += slots.checked([&] {
        const double before = heap_bytes();
        const char* const figure = count == many ? "heap_bytes_each" : "baseline_heap_bytes_each";
        const auto at_peak = [&] {
          if (!result.figures.contains(figure))
            result.figures[figure] = (heap_bytes() - before) / static_cast<double>(count);
        };
        measured.own.add(round(own, slots, count, at_peak), count);
      });
    });
    (count == many ? result.own : result.bare) = measured.own;
  }
  setup.report(result);
}

}  // namespace

void run_pending(const Setup& setup) {
  compare(
      setup, "pending", [](const Setup& on, const Slots& slots, std::uint64_t count, auto at_peak) {
        return time_of([&, from = on.from(), to = on.to()] {
          for (std::uint64_t i = 0; i < count; ++i)
            to.receive(i, slots.target().slice(i * piece_bytes, piece_bytes));
          at_peak();
          for (std::uint64_t i = 0; i < count; ++i)
            from.send(i, slots.source().slice(i * piece_bytes, piece_bytes), {.route = on.route});
          to.sync();
        });
      });
  compare(setup, "pieces",
          [](const Setup& /*on*/, const Slots& slots, std::uint64_t count, auto at_peak) {
            std::vector<std::uint64_t> indices(count);
            std::iota(indices.begin(), indices.end(), 0);
            std::shuffle(indices.begin(), indices.end(), std::mt19937_64(count));
            return time_of([&] {
              const Buffer from = slots.source().blocks(piece_bytes, indices);
              const Buffer to = slots.target().blocks(piece_bytes, indices);
              (void)slots.move(from, to);
              at_peak();
            });
          });
}

}  // namespace peerlane::bench
