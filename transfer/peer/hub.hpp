#pragma once

#include <peerlane/limits.hpp>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "base/spin.hpp"
#include "memory/pool.hpp"
#include "net/fabric.hpp"
#include "net/network.hpp"
#include "transfer/peer/peer_transfer.hpp"
#include "transfer/probe.hpp"
#include "transfer/transports/ipc/threads.hpp"

namespace peerlane::transfer {

/// What all of a runtime's peers share.
class Hub {
 public:
  /// `home` is a GPU's context, if the runtime has one.
  Hub(std::string own_name, const Limits& bounds, const std::shared_ptr<backend::Context>& home)
      : name(std::move(own_name)),
        limits(bounds),
        context(*home),
        staging(make_pool(home, backend::Space::pinned)),
        device_staging(make_pool(home, backend::Space::device)) {}

  /// Under the mutex: has it reported soon, if it is over and no copy is under way.
  void finish_if_quiet(PeerTransfer& peer_transfer) {
    if (peer_transfer.session != nullptr || peer_transfer.copies_under_way > 0) return;
    peer_transfer.pull = {};
    if (ended_.empty() && !report_follows_) network->post([this] { report_ended(); });
    ended_.push_back(peer_transfer.shared_from_this());
    ++unreported_;
  }

  [[nodiscard]] bool has_unreported() const noexcept { return unreported_ > 0; }

  /// Runs `step` under the mutex, and then reports what has ended, with no hop to another thread.
  template <class Step>
  void run_and_report(Step step) {
    std::unique_lock lock(mutex);
    report_follows_ = true;
    step();
    report_follows_ = false;
    const std::vector<PeerTransferPtr> ended = std::exchange(ended_, {});
    lock.unlock();
    if (!ended.empty()) on_ended(ended);
    unreported_ -= ended.size();
  }

  /// Not under the mutex.
  void report_ended() {
    run_and_report([] {});
  }

  /// Takes each half once, under no lock, when nothing touches its view any more.
  std::function<void(std::span<const PeerTransferPtr>)> on_ended;
  const std::string name;
  const Limits limits;
  backend::Context& context;
  // Each connection bounds what it takes of these.
  const std::shared_ptr<memory::Pool> staging;
  const std::shared_ptr<memory::Pool> device_staging;
  /// Guards all state of peers. The scheduler's lock may be held around it, never within.
  SpinMutex mutex;
  // Each is null until it is needed.
  std::unique_ptr<IpcThreads> ipc;
  std::unique_ptr<Probe> fabric_probe;  ///< Confined to the fabric's thread.
  std::unique_ptr<net::Fabric> fabric;
  std::unique_ptr<net::Network> network;
  /// Halves that can end without a further call on either side.
  std::uint64_t draining = 0;

 private:
  static std::shared_ptr<memory::Pool> make_pool(const std::shared_ptr<backend::Context>& home,
                                                 backend::Space space) {
    return std::make_shared<memory::Pool>(home, space, ~std::uint64_t{0}, 256);
  }

  std::vector<PeerTransferPtr> ended_;
  bool report_follows_ = false;
  std::atomic<std::uint64_t> unreported_{0};
};

}  // namespace peerlane::transfer
