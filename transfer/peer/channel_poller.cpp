#include "transfer/peer/channel_poller.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "base/failure.hpp"

namespace peerlane::transfer {

namespace {

/// In a flood, each look at a channel takes the locks and their cache lines from the caller. So
/// news is left to gather: a microsecond for each transfer under way, up to this.
constexpr std::uint64_t max_gathered = 24;

void let_gather(std::uint64_t under_way) {
  if (under_way < ChannelPoller::flood) return;
  const std::chrono::microseconds span(std::min(under_way, max_gathered));
  for (Spinner spinner; spinner.pause() < span;) {
  }
}

}  // namespace

ChannelPoller::ChannelPoller() : bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!bell_) raise(Errc::resource_limit, "no descriptor is free; raise `ulimit -n`");
  thread_ = start_thread("pl-ipc", [this] { run(); });
}

template <class Change>
void ChannelPoller::change(Change apply) {
  const std::lock_guard lock(mutex_);
  apply();
  changed_ = true;
  wake();
}

void ChannelPoller::wake() { eventfd_write(bell_.get(), 1); }

void ChannelPoller::stop() {
  if (!thread_.joinable()) return;
  change([&] { stopping_ = true; });
  thread_.join();
}

void ChannelPoller::add(net::Channel& channel, Serve serve) {
  change([&] { entries_.push_back({&channel, std::move(serve)}); });
}

void ChannelPoller::remove(const net::Channel& channel) {
  change([&] {
    std::erase_if(entries_, [&](const Entry& entry) { return entry.channel == &channel; });
  });
}

void ChannelPoller::run() {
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
      if (entry.channel->is_tended() || !entry.channel->has_news()) continue;
      under_way += entry.serve(false).under_way;
      had_news = true;
    }
    let_gather(under_way);
    if (!had_news && spinner.pause() < Spinner::limit()) continue;
    if (!had_news) sleep(entries);
    spinner = {};
  }
}

void ChannelPoller::sleep(std::vector<Entry>& entries) {
  std::vector<pollfd> watched{{bell_.get(), POLLIN, 0}};
  bool has_news = false;
  for (const Entry& entry : entries) {
    entry.channel->doze();
    has_news |= entry.channel->has_news();
    watched.push_back({entry.is_open ? entry.channel->socket().number() : -1, POLLIN, 0});
  }
  if (!has_news) poll(watched.data(), watched.size(), -1);
  for (const Entry& entry : entries) entry.channel->wake();
  if (eventfd_t rings = 0; watched[0].revents != 0) eventfd_read(bell_.get(), &rings);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (watched[i + 1].revents != 0) entries[i].is_open = entries[i].serve(true).is_open;
  }
}

}  // namespace peerlane::transfer
