#include "device/sequence.hpp"

#include <cstring>
#include <deque>

#include "memory/host_copy.hpp"

namespace peerlane::device {
namespace {

/// Above this, a call of the driver's costs next to nothing beside the work.
constexpr std::uint64_t max_run_bytes = std::uint64_t{32} << 20;

bool needs_table(const Selection& view) { return view.pattern && view.pattern->is_table(); }

bool has_free_kernels(const Copier& copier) {
  return copier.without_kernels() == nullptr && !copier.is_throttled();
}

bool joins_wave(const Plan& plan, std::uint64_t bytes) {
  return plan.shared_runs > 0 || (plan.is_one_local_run && bytes < max_run_bytes);
}

/// Takes launches as a stream does, and only lists them. Nothing else is asked of it.
class LaunchList final : public backend::Stream {
 public:
  void launch(const backend::Launch& launch) override {
    launches.emplace_back(launch).arguments =
        arguments_.emplace_back(launch.arguments.begin(), launch.arguments.end());
  }

  void wait(const backend::FencePtr& /*fence*/) override { std::abort(); }
  backend::FencePtr record() override { std::abort(); }
  void copy(Address /*to*/, Extent /*from*/, backend::Ends /*ends*/) override { std::abort(); }
  void copy(const Box& /*box*/, backend::Ends /*ends*/) override { std::abort(); }
  void fill(Extent /*to*/, std::uint64_t /*pattern*/) override { std::abort(); }
  std::shared_ptr<const backend::Timestamp> stamp() override { std::abort(); }

  std::vector<backend::Launch> launches;

 private:
  std::deque<std::vector<std::byte>> arguments_;
};

}  // namespace

bool Sequence::takes(const PreparedLaunch& launch) noexcept {
  return !launch.extras && launch.geometry.plain() && !launch.kernel->function->needs_cluster;
}

bool Sequence::takes_copy(const Copier& copier, const Selection& to, const Selection& from,
                          backend::Ends ends) {
  if (!has_free_kernels(copier) || needs_table(to) || needs_table(from)) return false;
  const Plan plan = copier.plan(to, from, ends);
  return to.size() == 0 || joins_wave(plan, to.size()) ||
         (plan.mover == Mover::kernel && copier.link_of(ends) == Link::local);
}

bool Sequence::takes_fill(const Copier& copier, const Selection& to) noexcept {
  constexpr std::uint64_t max_by_bytes = 64 << 10;
  return has_free_kernels(copier) && !needs_table(to) &&
         (to.pattern || to.size() <= (kernels::word_of(to) >= 4 ? max_run_bytes : max_by_bytes));
}

Sequence::Place Sequence::append(Step step) {
  steps_.push_back(std::move(step));
  return steps_.size();
}

Sequence::Place Sequence::add(PreparedLaunch launch) {
  return launch.geometry.empty() ? 0 : append(std::move(launch));
}

Sequence::Place Sequence::add_copy(const Selection& to, const Selection& from, const Plan& plan,
                                   Place after) {
  if (to.size() == 0) return 0;
  if (!joins_wave(plan, to.size())) return append(Gather{to, from});
  if (last_wave_ <= after) last_wave_ = append(Wave{});
  list_copies(to, from, std::get<Wave>(steps_[last_wave_ - 1]));
  return last_wave_;
}

Sequence::Place Sequence::add_fill(const Selection& to, std::uint64_t pattern) {
  return to.size() == 0 ? 0 : append(Fill{to, pattern});
}

void Sequence::seal() {
  if (context_.is_host()) return;
  LaunchList list;
  issue(list);
  if (list.launches.size() > 1) graph_ = context_.make_graph(list.launches);
}

void Sequence::issue(backend::Stream& stream) const {
  if (graph_) return graph_->launch(stream);
  for (const Step& step : steps_) {
    if (const auto* const launch = std::get_if<PreparedLaunch>(&step)) {
      stream.launch(launch->plain());
    } else {
      context_.is_host() ? issue_on_host(stream, step) : issue_on_gpu(stream, step);
    }
  }
}

void Sequence::issue_on_gpu(backend::Stream& stream, const Step& step) const {
  if (const auto* const gather = std::get_if<Gather>(&step))
    return kernels_->gather(stream, {gather->to}, {gather->from});
  if (const auto* const fill = std::get_if<Fill>(&step))
    return kernels_->fill(stream, {fill->to}, fill->pattern);
  for (std::span<const kernels::Copy> rest = std::get<Wave>(step); !rest.empty();) {
    const std::size_t count = std::min(rest.size(), kernels::CopyKernels::max_copies);
    kernels_->copy_each(stream, rest.first(count));
    rest = rest.subspan(count);
  }
}

void Sequence::issue_on_host(backend::Stream& stream, const Step& step) {
  stream.call([&step] {
    if (const auto* const gather = std::get_if<Gather>(&step))
      return memory::copy_now(gather->to, gather->from);
    if (const auto* const fill = std::get_if<Fill>(&step))
      return memory::fill_now(fill->to, fill->pattern);
    for (const kernels::Copy& each : std::get<Wave>(step))
      std::memcpy(pointer_to(each.to), pointer_to(each.from), each.bytes);
  });
}

}  // namespace peerlane::device
