#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include "base/failure.hpp"
#include "base/spin.hpp"
#include "base/worker.hpp"

namespace peerlane::transfer {

/// Those who want to receive an id from whichever peer sends it. Thread-safe, under any lock.
class Watchers {
 public:
  /// Runs on the callback thread, when `peer` has sent what no receive waited for; or with `loss`,
  /// when any peer is lost.
  using Callback = std::function<void(const std::string& peer, const Failure& loss)>;

  explicit Watchers(Worker& callback_thread) : callback_thread_(callback_thread) {}

  /// Replaces that id's callback, which may still run for what came before. It may be empty.
  void set(bool is_message, std::uint64_t id, Callback callback);
  void clear();

  void note_send(const std::string& peer, bool is_message, std::uint64_t id);
  void note_loss(const std::string& peer, const Failure& loss);

 private:
  Worker& callback_thread_;
  SpinMutex mutex_;
  std::map<std::pair<bool, std::uint64_t>, Callback> callbacks_;
};

}  // namespace peerlane::transfer
