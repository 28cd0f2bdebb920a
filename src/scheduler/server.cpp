#include "scheduler/server.hpp"

#include <algorithm>
#include <mutex>
#include <utility>

#include "base/thread.hpp"

namespace peerlane::scheduler {
namespace {

/// How long the thread leaves the lanes to a caller that has stood in. It is the most by which an
/// operation that nobody waits for can start late.
constexpr std::chrono::microseconds lease{40};

}  // namespace

Server::Server(const std::string& name, backend::Context& context, device::Copier& copier,
               std::size_t lane_count, Reporter& reporter)
    : context_(context),
      copier_(copier),
      reporter_(reporter),
      flags_(context, lane_count + 1),
      issuer_(context, copier, flags_, lane_count, reporter, bell_),
      staging_in_(context.make_stream([this] { bell_.ring(); })),
      staging_out_(context.make_stream([this] { bell_.ring(); })),
      route_copies_(context, copier, flags_[lane_count],
                    {[this] { bell_.ring(); },
                     [this](const Failure& fault) { reporter_.lost(context_, fault); }}) {
  thread_ = start_thread(name, [this] { run(); });
}

void Server::stop() {
  if (!thread_.joinable()) return;
  post([this] { stopping_ = true; });
  thread_.join();
  const std::lock_guard lock(issuing_);
  issuer_.close();
  staging_in_.reset();
  staging_out_.reset();
  route_copies_.close();
}

void Server::stand_in(const Operation& operation) {
  // The thread spins on that line, so it is written no more often than it must be.
  const Time now = Clock::now();
  if (lent_until_.load(std::memory_order_relaxed) < now + lease / 2)
    lent_until_.store(now + lease, std::memory_order_relaxed);
  for (Spinner spinner; !operation.started_or_settled();) {
    if (const std::unique_lock lock(issuing_, std::try_to_lock); lock) {
      if (!issuer_.has_little_to_issue()) return recall();
      context_.as_own_thread([this] { issuer_.step(); });
      if (operation.started_or_settled()) return;
    }
    if (spinner.pause() > lease / 2) return;
  }
}

void Server::run() {
  context_.adopt_thread();
  for (Spinner spinner; !stopping_;) {
    // While the lanes are lent, the bell is the caller's to keep in its cache.
    const bool is_lent = Clock::now() < lent_until_.load(std::memory_order_relaxed);
    const bool has_mail = is_lent || bell_.answer();
    if (has_mail) {
      if (!is_lent) issuer_.prefetch_mailbox();
      tasks_.take(due_tasks_);
      moves_.take(due_moves_);
    }
    if (is_lent && due_tasks_.empty() && due_moves_.empty() && !routes_are_busy()) {
      (spinner = {}).pause();
    } else if (step(has_mail) || has_mail) {  // A caller may have taken the mail, and issued it.
      spinner = {};
    } else {
      idle(spinner);
    }
  }
  staged_.give_up();
}

bool Server::step(bool has_mail) {
  const std::lock_guard lock(issuing_);
  if (has_mail) issuer_.notice_mail();
  for (Move& move : due_moves_) route_copies_.add(std::move(move));
  for (const auto& task : due_tasks_) task();
  bool progress = !due_moves_.empty() || !due_tasks_.empty();
  due_moves_.clear();
  due_tasks_.clear();
  progress |= issuer_.step();
  progress |= staged_.reap();
  if (route_copies_.is_busy()) progress |= route_copies_.step();
  lanes_are_busy_ = issuer_.is_busy();
  return progress;
}

bool Server::routes_are_busy() const noexcept {
  return !staged_.empty() || route_copies_.is_busy();
}

// A GPU cannot ring, and a host function would not run after a fault; so its fences are polled, at
// intervals that stay a small part of the time already waited.
void Server::idle(Spinner& spinner) {
  using namespace std::chrono_literals;
  const auto waited = spinner.pause();
  if (waited < Spinner::limit()) return;
  const bool polls = !context_.is_host() && (lanes_are_busy_ || routes_are_busy());
  bell_.sleep(polls ? Clock::now() + std::min<Clock::duration>(waited / 32, 1ms) : never);
}

void Server::copy(Direction direction, Selection view, Address host, Done done) {
  post([this, direction, view = std::move(view), host, done = std::move(done)] {
    backend::Stream& stream = direction == Direction::upload ? *staging_in_ : *staging_out_;
    Selection to = view;
    Selection from{{host, host + view.size()}};
    backend::Ends ends{&context_, nullptr};
    if (direction == Direction::download) {
      std::swap(to, from);
      std::swap(ends.to, ends.from);
    }
    const Failure refusal =
        attempt([&] { copier_.copy(stream, to, from, ends, copier_.plan(to, from, ends)); });
    staged_.add(stream.record(), [this, refusal, done](const Failure& fault) {
      if (fault) reporter_.lost(context_, fault);
      done(fault ? fault : refusal);
    });
    staged_.hurry();
  });
}

}  // namespace peerlane::scheduler
