#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "node/commons.hpp"

namespace peerlane::node {

/// One client's transfers and messages that have not settled. Thread-safe.
class Halves {
 public:
  struct Half {
    detail::Ticket ticket;
    detail::Completion* operation = nullptr;
    std::optional<std::uint64_t> id;  ///< If `IdUsers` follows its turns.
    Time posted = Clock::now();
  };

  explicit Halves(Commons& commons) : commons_(commons) {}

  /// It may have settled already.
  void add(std::uint64_t serial, detail::Completion& operation, std::optional<std::uint64_t> id) {
    operation.retain();
    Half half{{commons_.hosting, &operation}, &operation, id};
    const std::lock_guard lock(mutex_);
    operation.settled() ? note(half)
                        : void(open_.emplace_hint(open_.end(), serial, std::move(half)));
  }

  /// Once it has settled.
  void remove(std::uint64_t serial) {
    const std::lock_guard lock(mutex_);
    if (const auto ended = open_.extract(serial)) note(ended.mapped());
  }

  bool cancel(std::uint64_t serial) {
    const std::lock_guard lock(mutex_);
    const auto found = open_.find(serial);
    return found != open_.end() && found->second.ticket.cancel();
  }

  /// Fails those that `close` would.
  void abandon(const Failure& cause) {
    const std::lock_guard lock(mutex_);
    for (const auto& [serial, half] : open_) commons_.hosting->abandon(*half.operation, cause);
  }

  /// How many there are, and the age of the oldest.
  std::pair<std::size_t, std::chrono::nanoseconds> census() {
    const std::lock_guard lock(mutex_);
    return {open_.size(),
            open_.empty() ? Clock::duration{} : Clock::now() - open_.begin()->second.posted};
  }

 private:
  void note(const Half& half) {
    if (half.id && half.operation->failure) commons_.ids.note_failure(*half.id);
  }

  Commons& commons_;
  std::mutex mutex_;
  std::map<std::uint64_t, Half> open_;  ///< By serial.
};

}  // namespace peerlane::node
