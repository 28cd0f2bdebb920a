// One transfer of a view at a time, from the first call until both halves have settled.
#include <algorithm>

#include <random>

#include "base/failure.hpp"
#include "tools/bench/payload.hpp"

namespace peerlane::bench {
namespace {

/// Checking takes far longer than moving, and a rested device is slow at first.
constexpr int moves_per_check = 8;

void require_direct(const Setup& setup) {
  const RouteInfo route = setup.runtime.route(setup.from(), setup.to());
  if (route.route != Route::direct)
    raise(Errc::invalid_argument,
          "this case's baselines need a direct route, and {}; name other --devices", route.reason);
}

template <class Move>
void time_own(Slots& slots, Result& result, Move move) {
  Report report;
  result.wrong_bytes += slots.checked([&] {
    for (int i = 0; i < moves_per_check; ++i) result.own.add(time_of([&] { report = move(); }));
  });
  result.bytes = report.bytes;
  result.piece_bytes = slots.slot_bytes();
  result.route = to_string(report.route);
  result.mover = to_string(report.mover);
}

void time_bare(Slots& slots, Result& result, const ViewBaseline& baseline,
               int moves = moves_per_check) {
  result.baseline = baseline.name;
  baseline.prepare();
  result.wrong_bytes += slots.checked([&] {
    for (int i = 0; i < moves; ++i) result.bare.add(time_of(baseline.move));
  });
}

}  // namespace

void run_blocks(const Setup& setup) {
  require_direct(setup);
  const PayloadKernels kernels(setup.from());
  std::mt19937_64 random(1);
  for (const std::uint64_t bytes : setup.sizes) {
    if (bytes % 16 != 0 || bytes >> 32 != 0)
      raise(Errc::invalid_argument,
            "a block has {} bytes; its baseline needs a multiple of 16, below 4G", bytes);
    Slots slots(setup, kernels, bytes, bytes, 2 * block_count);
    BlockLists lists;
    const auto draw = [&] {
      lists = draw_blocks(block_count, random);
      slots.expect(lists);
    };
    draw();
    const std::vector<ViewBaseline> baselines =
        blocks_baselines(slots.source(), slots.target(), bytes, lists);

    Result reused{.name = "blocks"};
    Result fresh{.name = "blocks_fresh"};
    Result batch{.name = "blocks"};
    repeat(setup.time_per_row, {&reused, &fresh, &batch}, [&] {
      draw();
      time_own(slots, fresh, [&] {
        return slots.move(slots.source().blocks(bytes, lists.from),
                          slots.target().blocks(bytes, lists.to));
      });
      const Buffer from = slots.source().blocks(bytes, lists.from);
      const Buffer to = slots.target().blocks(bytes, lists.to);
      (void)slots.move(from, to);
      time_own(slots, reused, [&] { return slots.move(from, to); });
      time_bare(slots, reused, baselines[0]);
      if (baselines.size() > 1) time_bare(slots, batch, baselines[1], 1);
    });
    const auto beside = [](Result own, const Result& other) {
      own.baseline = other.baseline;
      own.bare = other.bare;
      return own;
    };
    setup.report(reused);
    if (baselines.size() > 1) {
      Result row = beside(reused, batch);
      row.wrong_bytes = batch.wrong_bytes;
      setup.report(row);
    }
    setup.report(beside(fresh, reused));
  }
}

void run_strided(const Setup& setup) {
  require_direct(setup);
  const PayloadKernels kernels(setup.from());
  const std::uint64_t total =
      setup.from().info().memory_bytes >> 32 == 0 || setup.from().info().uuid.empty() ? 8 << 20
                                                                                      : 128 << 20;
  for (const std::uint64_t width : setup.sizes) {
    if (width % 8 != 0)
      raise(Errc::invalid_argument, "a row has {} bytes; give a multiple of 8", width);
    const std::uint64_t rows = std::max<std::uint64_t>(total / width, 2);
    const auto rows_of = [&](const Buffer& all) {
      return all.strided({rows}, {static_cast<std::int64_t>(all.size() / rows)}, width);
    };
    for (const bool packs : {true, false}) {
      Slots slots(setup, kernels, width, 2 * width, rows, packs);
      const Buffer from = rows_of(slots.source());
      const Buffer to = rows_of(slots.target());
      const ViewBaseline baseline = rows_baseline(slots.source(), slots.target(), width, rows);
      Result result{.name = packs ? "strided" : "strided_both"};
      repeat(setup.time_per_row, {&result}, [&] {
        time_own(slots, result, [&] { return slots.move(from, to); });
        time_bare(slots, result, baseline);
      });
      setup.report(result);
    }
  }
}

}  // namespace peerlane::bench
