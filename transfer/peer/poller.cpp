#include "transfer/peer/poller.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "base/failure.hpp"
#include "device/steps.hpp"

namespace peerlane::transfer {

namespace {

/// In a flood, each look at a channel takes the locks and their cache lines from the caller. So
/// news is left to gather: a microsecond for each transfer under way, up to this.
constexpr std::uint64_t max_gathered = 24;

thread_local bool in_round = false;

void let_gather(std::uint64_t under_way) {
  if (under_way < Poller::flood) return;
  const std::chrono::microseconds span(std::min(under_way, max_gathered));
  for (Spinner spinner; spinner.pause() < span;) {
  }
}

}  // namespace

Poller::Poller(std::span<const device::Site> sites) {
  for (const device::Site& site : sites) {
    if (!site.steps || site.steps->wake_poller) continue;
    steps_.push_back(site.steps);
    site.steps->wake_poller = [this] {
      if (is_asleep_) wake();
    };
  }
}

void Poller::start() {
  std::call_once(started_, [this] {
    bell_ = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!bell_) raise(Errc::resource_limit, "no descriptor is free; raise `ulimit -n`");
    thread_ = start_thread("pl-poller", [this] { run(); });
  });
}

template <class Change>
void Poller::change(Change apply) {
  const std::lock_guard lock(mutex_);
  apply();
  changed_ = true;
  wake();
}

void Poller::wake() { eventfd_write(bell_.get(), 1); }

void Poller::stop() {
  if (!thread_.joinable()) return;
  change([&] { stopping_ = true; });
  thread_.join();
}

void Poller::add(net::Channel& channel, Serve serve) {
  change([&] { entries_.push_back({&channel, std::move(serve)}); });
}

void Poller::remove(const net::Channel& channel) {
  change([&] {
    std::erase_if(entries_, [&](const Entry& entry) { return entry.channel == &channel; });
  });
}

bool Poller::is_in_round() noexcept { return in_round; }

void Poller::stand_in() {
  if (steps_.empty()) return;
  lease_.renew();
  poll_steps();
}

bool Poller::poll_steps() {
  const std::unique_lock lock(round_, std::try_to_lock);
  if (!lock) return true;
  in_round = true;
  bool had_news = false;
  for (const auto& steps : steps_) had_news |= steps->poll();
  while (!deferred_.empty()) {
    for (const auto& task : std::exchange(deferred_, {})) task();
  }
  in_round = false;
  return had_news;
}

void Poller::run() {
  std::vector<Entry> entries;
  for (Spinner spinner;;) {
    if (changed_ && changed_.exchange(false)) {
      entries.clear();
      const std::lock_guard lock(mutex_);
      if (stopping_) return;
      entries = entries_;
    }
    bool had_news = false;
    std::uint64_t under_way = 0;
    for (const Entry& entry : entries) {
      if (entry.channel->lease.is_held() || !entry.channel->has_news()) continue;
      under_way += entry.serve(false).under_way;
      had_news = true;
    }
    had_news |= lease_.is_held() || poll_steps();
    let_gather(under_way);
    if (had_news) spinner = {};
    // A GPU idles for as long as this is late, so then it spins through a stage of a pipeline.
    const auto waited = spinner.pause();
    if (waited < Spinner::limit()) continue;
    const bool is_awaited = std::ranges::any_of(
        steps_, [](const auto& steps) { return steps->is_busy() || steps->has_waiters(); });
    if (waited >= (is_awaited ? 10 : 1) * Spinner::limit() && sleep(entries, waited)) spinner = {};
  }
}

// A GPU cannot ring. So words are polled, at intervals that stay a small part of the time waited.
bool Poller::sleep(std::vector<Entry>& entries, std::chrono::nanoseconds waited) {
  std::vector<pollfd> watched{{bell_.get(), POLLIN, 0}};
  bool has_news = false;
  for (const Entry& entry : entries) {
    entry.channel->doze();
    has_news |= entry.channel->has_news();
    watched.push_back({entry.is_open ? entry.channel->socket().number() : -1, POLLIN, 0});
  }
  is_asleep_ = true;
  const bool polls = std::ranges::any_of(steps_, &device::Steps::is_busy);
  const timespec interval{0, std::min<long>(waited.count() / 32, 1'000'000)};
  if (!has_news)
    has_news = ppoll(watched.data(), watched.size(), polls ? &interval : nullptr, nullptr) != 0;
  is_asleep_ = false;
  for (const Entry& entry : entries) entry.channel->wake();
  if (eventfd_t rings = 0; watched[0].revents != 0) eventfd_read(bell_.get(), &rings);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (watched[i + 1].revents != 0) entries[i].is_open = entries[i].serve(true).is_open;
  }
  return has_news;
}

}  // namespace peerlane::transfer
