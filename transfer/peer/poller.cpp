#include "transfer/peer/poller.hpp"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <system_error>

#include "base/failure.hpp"
#include "device/steps.hpp"

namespace peerlane::transfer {

namespace {

/// In a flood, each look at a channel takes the locks and their cache lines from the caller. So
/// news is left to gather: a microsecond for each transfer under way, up to this.
constexpr std::uint64_t max_gathered = 24;

/// So many channels stay warm however quiet they are: a machine's other GPUs, at least.
constexpr std::size_t always_warm = 8;
/// A further one dozes once it has been quiet for one or two of these.
constexpr std::chrono::milliseconds sweep_interval{2};
/// While it spins, it asks the kernel about dozing channels this often. A wake-up takes longer.
constexpr std::chrono::microseconds socket_interval{20};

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
      if (is_asleep_) ring_bell();
    };
  }
}

void Poller::start() {
  std::call_once(started_, [this] {
    bell_ = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    epoll_ = Descriptor(epoll_create1(EPOLL_CLOEXEC));
    if (!bell_ || !epoll_) raise(Errc::resource_limit, "no descriptor is free; raise `ulimit -n`");
    watch(bell_.get(), nullptr);
    thread_ = start_thread("pl-poller", [this] { run(); });
    for (const auto& steps : steps_) steps->is_polled = true;
  });
}

void Poller::watch(int descriptor, const net::Channel* channel) {
  epoll_event event{.events = EPOLLIN, .data = {.ptr = const_cast<net::Channel*>(channel)}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0)
    raise(Errc::resource_limit, "a socket cannot be watched: {}; check fs.epoll.max_user_watches",
          std::generic_category().message(errno));
}

void Poller::change(std::function<void()> apply) {
  {
    const std::lock_guard lock(mutex_);
    changes_.push_back(std::move(apply));
    changed_ = true;
  }
  ring_bell();
}

void Poller::ring_bell() { eventfd_write(bell_.get(), 1); }

void Poller::stop() {
  if (!thread_.joinable()) return;
  change([this] { stopping_ = true; });
  thread_.join();
}

void Poller::add(net::Channel& channel, Serve serve) {
  watch(channel.socket().number(), &channel);
  change([this, &channel, serve = std::move(serve)] {
    note_news(entries_[&channel] = {&channel, serve});
  });
}

void Poller::remove(const net::Channel& channel) {
  change([this, key = &channel] {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return;
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, found->second.channel->socket().number(), nullptr);
    std::erase(warm_, &found->second);
    entries_.erase(found);
  });
}

void Poller::warm_up(const net::Channel& channel) {
  change([this, key = &channel] {
    if (const auto found = entries_.find(key); found != entries_.end()) note_news(found->second);
  });
}

bool Poller::is_in_round() noexcept { return in_round; }

void Poller::stand_in(Time now, std::chrono::microseconds span) {
  if (steps_.empty()) return;
  lease_.renew(now, span);
  poll_steps(now);
}

bool Poller::poll_steps(Time now) {
  const std::unique_lock lock(round_, std::try_to_lock);
  if (!lock) return true;
  in_round = true;
  bool had_news = false;
  for (const auto& steps : steps_) had_news |= steps->poll(now);
  while (!deferred_.empty()) {
    for (const auto& task : std::exchange(deferred_, {})) task();
  }
  in_round = false;
  return had_news;
}

void Poller::run() {
  Time next_look;
  for (Spinner spinner;;) {
    if (changed_ && changed_.exchange(false)) {
      std::unique_lock lock(mutex_);
      const auto changes = std::exchange(changes_, {});
      lock.unlock();
      for (const auto& apply : changes) apply();
      if (stopping_) return entries_.clear();
    }
    bool had_news = false;
    std::uint64_t under_way = 0;
    for (Entry* entry : warm_) {
      if (entry->channel->lease.is_held()) {
        entry->last_news = sweeps_;
      } else if (entry->channel->has_news()) {
        under_way += entry->serve(false).under_way;
        entry->last_news = sweeps_;
        had_news = true;
      }
    }
    if (entries_.size() > std::min(warm_.size(), always_warm) && Clock::now() >= next_look) {
      had_news |= answer_sockets();
      sweep();
      next_look = Clock::now() + socket_interval;
    }
    const Time now = Clock::now();
    had_news |= lease_.is_held(now) || poll_steps(now);
    let_gather(under_way);
    if (had_news) spinner = {};
    // A GPU idles for as long as this is late, so then it spins through a stage of a pipeline.
    const auto waited = spinner.pause();
    if (waited < Spinner::limit()) continue;
    const bool is_awaited = std::ranges::any_of(
        steps_, [](const auto& steps) { return steps->is_busy() || steps->has_waiters(); });
    if (waited >= (is_awaited ? 10 : 1) * Spinner::limit() && sleep(waited)) spinner = {};
  }
}

// A GPU cannot ring. So words are polled, at intervals that stay a small part of the time waited.
bool Poller::sleep(std::chrono::nanoseconds waited) {
  bool has_news = false;
  for (Entry* entry : warm_) {
    entry->channel->doze();
    has_news |= entry->channel->has_news();
  }
  is_asleep_ = true;
  const bool polls = std::ranges::any_of(steps_, &device::Steps::is_busy);
  const timespec interval{0, std::min<long>(waited.count() / 32, 1'000'000)};
  pollfd all{epoll_.get(), POLLIN, 0};
  const bool has_rung = !has_news && ppoll(&all, 1, polls ? &interval : nullptr, nullptr) != 0;
  is_asleep_ = false;
  for (Entry* entry : warm_) entry->channel->wake();
  if (has_rung) answer_sockets();
  return has_news || has_rung;
}

bool Poller::answer_sockets() {
  std::array<epoll_event, 64> events{};
  const int count = std::max(epoll_wait(epoll_.get(), events.data(), events.size(), 0), 0);
  for (const epoll_event& event : std::span(events).first(static_cast<std::size_t>(count))) {
    const auto* const channel = static_cast<const net::Channel*>(event.data.ptr);
    if (eventfd_t rings = 0; channel == nullptr) eventfd_read(bell_.get(), &rings);
    // One that is being added rings again.
    const auto found = entries_.find(channel);
    if (found == entries_.end()) continue;
    Entry& entry = found->second;
    note_news(entry);
    if (!entry.serve(true).is_open)
      epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, entry.channel->socket().number(), nullptr);
  }
  return count > 0;
}

void Poller::note_news(Entry& entry) {
  entry.last_news = sweeps_;
  if (std::exchange(entry.is_warm, true)) return;
  entry.channel->wake();
  warm_.push_back(&entry);
}

void Poller::sweep() {
  if (warm_.size() <= always_warm || Clock::now() < next_sweep_) return;
  next_sweep_ = Clock::now() + sweep_interval;
  std::ranges::sort(warm_, std::greater(), &Entry::last_news);
  for (; warm_.size() > always_warm && warm_.back()->last_news < sweeps_; warm_.pop_back()) {
    Entry& entry = *warm_.back();
    entry.channel->doze();
    if (entry.channel->has_news()) {
      entry.channel->wake();
      break;
    }
    entry.is_warm = false;
  }
  ++sweeps_;
}

}  // namespace peerlane::transfer
