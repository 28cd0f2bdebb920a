#include "device/planner.hpp"

#include <algorithm>

#include "kernels/copy_kernels.hpp"

namespace peerlane::device {
namespace {

/// Below this, a copy engine spends more on each row than on its bytes.
constexpr std::uint64_t wide_row = 512;
/// What a link moves in the time of a driver call.
constexpr std::uint64_t worth_a_call = std::uint64_t{1} << 20;

/// A kernel waits for a free multiprocessor. A copy within a GPU does so too, but one between GPUs
/// does not, so there only the smallest give that up.
bool is_small(std::uint64_t bytes, Link link) {
  return bytes <= (link == Link::local ? worth_a_call : link == Link::peer ? 64 << 10 : 0);
}

/// Of pieces that are too many and too small for the driver's copies, whatever the other side is.
bool is_long_list(const Selection& view) {
  return view.pattern && view.pattern->is_table() && view.pattern->run_bytes != 0 &&
         view.pattern->run_bytes < worth_a_call / Plan::few_runs &&
         view.runs() > Plan::few_runs * Plan::few_runs;
}

/// The driver's copies that it would take.
struct Survey {
  Survey(const Selection& to, const Selection& from) : first(box_at(to, from, 0).to) {
    std::uint64_t done = 0;
    for (; done < to.size() && calls < Plan::few_runs; ++calls) {
      const Rows rows = calls == 0 ? first : box_at(to, from, done).to;
      runs += rows.count * rows.planes;
      done += rows.bytes();
    }
    if (done == to.size()) return;
    const std::uint64_t all = std::max({to.runs(), from.runs(), runs + 1});
    calls = std::max(all / (runs / calls), calls + 1);
    runs = all;
  }

  [[nodiscard]] Mover mover() const {
    return calls > 1          ? Mover::batch
           : first.planes > 1 ? Mover::copy_3d
           : first.count > 1  ? Mover::copy_2d
                              : Mover::copy;
  }

  Rows first;
  std::uint64_t calls = 0;
  std::uint64_t runs = 0;
};

}  // namespace

Plan plan_copy(const Selection& to, const Selection& from, Link link, bool has_kernels) {
  const std::uint64_t bytes = to.size();
  if (bytes == 0) return {};
  const bool shares = has_kernels && is_small(bytes, link);
  if (!to.pattern && !from.pattern)
    return {.shared_runs = shares ? std::uint8_t{1} : std::uint8_t{0},
            .is_one_local_run = has_kernels && link == Link::local &&
                                ((to.range.begin ^ from.range.begin) & 15) == 0};

  if (has_kernels && (is_long_list(to) || is_long_list(from)))
    return {.mover = Mover::kernel, .wants_kernel = true};
  const Survey driver(to, from);
  Plan plan{.mover = driver.mover(), .calls = driver.calls};
  if (shares && driver.runs <= Plan::few_runs)
    plan.shared_runs = static_cast<std::uint8_t>(driver.runs);
  // Within a GPU a kernel is at least as fast, unless it is down to single bytes. Beyond one, the
  // copy engines leave the multiprocessors to the application.
  const bool engines_suit =
      bytes / driver.runs >= wide_row &&
      (bytes / driver.calls >= worth_a_call || (link == Link::bus && driver.calls == 1)) &&
      (link != Link::local || std::min(kernels::word_of(to), kernels::word_of(from)) < 4);
  plan.wants_kernel = plan.mover != Mover::copy && !engines_suit;
  if (plan.wants_kernel && has_kernels) {
    plan.mover = Mover::kernel;
    plan.calls = 1;
  }
  return plan;
}

}  // namespace peerlane::device
