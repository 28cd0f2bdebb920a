#pragma once

#include <peerlane/peers.hpp>

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "base/failure.hpp"
#include "base/spin.hpp"
#include "base/worker.hpp"

namespace peerlane::transfer {

/// Those who want to hear when a peer comes or goes, or sends what no receive waits for.
/// Thread-safe, under any lock.
class Watchers {
 public:
  /// Runs on the callback thread, when `peer` has sent what no receive waited for; or with `loss`,
  /// when any peer is lost.
  using Callback = std::function<void(const std::string& peer, const Failure& loss)>;

  explicit Watchers(Worker& callback_thread) : callback_thread_(callback_thread) {}

  /// Replaces that id's callback, which may still run for what came before. It may be empty.
  void set(bool is_message, std::uint64_t id, Callback callback);
  /// As `Runtime::on_peer`. `introduce` must follow for each peer that is connected, and then
  /// `end_introductions`.
  std::uint64_t subscribe(std::function<void(const PeerInfo&)> callback);
  void introduce(std::uint64_t subscription, const PeerInfo& peer);
  void end_introductions(std::uint64_t subscription);
  void unsubscribe(std::uint64_t subscription);
  void clear();

  // Under that peer's lock, which orders its news.
  void note_change(const PeerInfo& peer);
  void note_send(const std::string& peer, bool is_message, std::uint64_t id);
  void note_loss(const std::string& peer, const Failure& loss);

 private:
  struct Subscriber {
    std::function<void(const PeerInfo&)> callback;
    std::atomic<bool> is_cancelled{false};
    /// Until its introductions end: the peers that it has heard of.
    std::optional<std::set<std::string>> known{std::in_place};
  };

  void tell(const std::shared_ptr<Subscriber>& subscriber, const PeerInfo& peer);

  Worker& callback_thread_;
  SpinMutex mutex_;
  std::map<std::pair<bool, std::uint64_t>, Callback> callbacks_;
  std::map<std::uint64_t, std::shared_ptr<Subscriber>> subscribers_;
  std::uint64_t last_subscription_ = 0;
};

}  // namespace peerlane::transfer
