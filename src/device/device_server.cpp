#include "device/device_server.hpp"

#include <algorithm>
#include <future>
#include <mutex>
#include <utility>

#include "base/thread.hpp"

namespace peerlane::device {
namespace {

memory::Backing backing_of(const Limits& limits, bool exports) {
  if (exports) return memory::Backing::exported;
  return limits.ipc_mappings == 0 ? memory::Backing::plain : memory::Backing::virtual_memory;
}

}  // namespace

DeviceServer::DeviceServer(const Site& site, const Options& options, Reporter& reporter)
    : context_(site.context),
      steps(site.steps),
      registry(site.registry),
      pool(context_, backend::Space::device,
           std::min(options.limits.device_pool_bytes, context_->info().memory_bytes),
           options.alignment.device, backing_of(options.limits, options.exports), registry),
      pinned(std::make_shared<memory::Pool>(
          context_, backend::Space::pinned, options.limits.pinned_pool_bytes,
          options.alignment.pinned, backing_of(options.limits, false))),
      launcher(*context_, options.index),
      copier(site, options.limits),
      issuer_(*context_, copier, options.lane_count, RouteCopies::lane_count, reporter, bell_) {
  if (!steps || steps->ask_server) return;
  steps->ask_server = [this, &reporter] {
    post([this, &reporter] {
      if (const Failure fault = steps->tend()) reporter.lost(*context_, fault);
    });
  };
}

void DeviceServer::start(const std::string& thread_name) {
  thread_ = start_thread(thread_name, [this] { run(); });
}

void DeviceServer::stop() {
  if (!thread_.joinable()) return;
  post([this] { stopping_ = true; });
  thread_.join();
  if (steps) steps->close();
  const std::lock_guard lock(issuing_);
  issuer_.close();
  copier.close();
}

void DeviceServer::trim() {
  pool.trim();
  pinned->trim();
  copier.tables().trim();
  launcher.unload_dropped();
}

void DeviceServer::stand_in(const detail::Completion& awaited) {
  lease_.renew(Clock::now());
  for (Spinner spinner; !awaited.started_or_settled();) {
    if (const std::unique_lock lock(issuing_, std::try_to_lock); lock) {
      if (!issuer_.has_little_to_issue()) return recall();
      context_->as_own_thread([this] { issuer_.step(); });
      if (awaited.started_or_settled()) return;
    }
    if (spinner.pause() > Lease::usual_span / 2) return;
  }
}

void DeviceServer::run() {
  context_->adopt_thread();
  for (Spinner spinner; !stopping_;) {
    // While the lanes are lent, the bell is the caller's to keep in its cache.
    const bool is_lent = lease_.is_held();
    const bool has_mail = is_lent || bell_.answer();
    if (has_mail) {
      if (!is_lent) issuer_.prefetch_mailbox();
      tasks_.take(due_tasks_);
    }
    if (is_lent && due_tasks_.empty() && !route_copies_.is_busy()) {
      (spinner = {}).pause();
    } else if (step(has_mail) || has_mail) {  // A caller may have taken the mail, and issued it.
      spinner = {};
    } else {
      idle(spinner);
    }
  }
}

bool DeviceServer::step(bool has_mail) {
  const std::lock_guard lock(issuing_);
  if (has_mail) issuer_.notice_mail();
  // What a task holds may end a transfer, which should not wait for the next task.
  for (auto& task : due_tasks_) std::exchange(task, {})();
  bool progress = !due_tasks_.empty();
  due_tasks_.clear();
  progress |= issuer_.step();
  lanes_are_busy_ = issuer_.is_busy();
  return progress;
}

// A GPU cannot ring, and a host function would not run after a fault; so its fences are polled, at
// intervals that stay a small part of the time already waited.
void DeviceServer::idle(Spinner& spinner) {
  using namespace std::chrono_literals;
  const auto waited = spinner.pause();
  if (waited < Spinner::limit()) return;
  const bool polls = !context_->is_host() && lanes_are_busy_;
  bell_.sleep(polls ? Clock::now() + std::min<Clock::duration>(waited / 32, 1ms) : never);
}

void DeviceServer::move(Move&& move, Steps::Seat seat) {
  if (!has_steps()) return route_copies_.submit(std::move(move));
  // An engine's copy takes calls of the driver's of its own, while a step takes many at once.
  constexpr std::size_t flood = 8;
  const bool gathers = move.may_gather && steps->is_polled && Round::lists(move) &&
                       route_copies_.ahead_of(move) >= flood;
  if (move.prefers_engines && !seat && !gathers) {
    const std::lock_guard lock(choosing_);
    if (!steps->holds_a_queue()) return route_copies_.submit(std::move(move));
  }
  const auto lacks_table = [&](const Selection& view, std::size_t index) {
    return view.pattern && view.pattern->is_table() && !move.tables[index];
  };
  if (Round::lists(move) || (!lacks_table(move.to, 0) && !lacks_table(move.from, 1)))
    return steps->submit(std::move(move), std::move(seat));
  post([this, late = std::move(move)]() mutable {
    const Failure refusal = attempt([&] {
      late.tables = {copier.tables().for_steps(late.to), copier.tables().for_steps(late.from)};
    });
    refusal ? late.done(refusal) : steps->submit(std::move(late), {});
  });
}

void DeviceServer::drop_abandoned() {
  if (has_steps()) steps->drop_abandoned();
  if (route_copies_.is_busy()) post([this] { issuer_.drop_abandoned(); });
}

void DeviceServer::flush(bool has_commands) {
  if (const std::lock_guard lock(choosing_); !has_commands && !route_copies_.is_busy()) return;
  const auto issued = std::make_shared<std::promise<void>>();
  post([this, issued] {
    issuer_.issue_all();
    issued->set_value();
  });
  issued->get_future().wait_for(std::chrono::seconds(1));
}

Move DeviceServer::staging_move(Direction direction, Selection view, Address host,
                                Done done) const {
  Selection from = packed(view, host);
  backend::Ends ends{context_.get(), nullptr};
  if (direction == Direction::download) {
    std::swap(view, from);
    std::swap(ends.to, ends.from);
  }
  const Plan plan = copier.plan(view, from, ends);
  return {std::move(view), std::move(from), ends, plan, nullptr,
          std::move(done), direction,       true, true};
}

}  // namespace peerlane::device
