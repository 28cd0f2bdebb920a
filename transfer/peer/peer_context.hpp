#pragma once

#include <peerlane/runtime.hpp>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "transfer/peer/pending_connection.hpp"
#include "transfer/peer/poller.hpp"
#include "transfer/peer/watchers.hpp"
#include "transfer/transports/transports.hpp"

namespace peerlane::transfer {

/// What all of a runtime's peers share. Thread-safe.
struct PeerContext {
  /// `sites` are those of its devices. Throws for options that cannot be.
  PeerContext(const RuntimeOptions& options, std::span<const device::Site> sites,
              Worker& callback_thread);

  /// From now on, that peer is called with a secret of its own, which callers may prove too.
  void trust(const std::string& name, const std::string& secret);
  net::Credentials credentials_for(std::string_view name);
  net::Credentials credentials_for_callers();

  /// Starts what a connection through shared memory needs.
  void expect_channel();

  /// Gives halves that nothing touches any more to `on_ended`: on this thread, which holds no lock,
  /// or else on one of the network's. They have been counted in `unreported`.
  void report(std::span<const PeerTransferPtr> ended);
  void report_later(std::vector<PeerTransferPtr> ended);
  /// Once all connections are closed: ends the threads.
  void stop();

  const Introduction own;
  const net::Credentials credentials;
  const Limits limits;
  const std::shared_ptr<Inbox> inbox = std::make_shared<Inbox>();
  const std::shared_ptr<Exposures> exposures = std::make_shared<Exposures>(limits.kept_buffers);
  Transports transports;
  /// Takes each half once, under no lock.
  std::function<void(std::span<const PeerTransferPtr>)> on_ended;
  std::atomic<std::uint64_t> unreported{0};
  Poller poller;
  std::atomic<bool> cannot_accept{false};  ///< Its last try found no descriptor.
  Watchers watchers;
  bool has_ranks = false;                 ///< As `Peers::expect_ranks` says.
  std::unique_ptr<net::Network> network;  ///< Set before there is a peer.

 private:
  void report_due();

  SpinMutex mutex_;
  std::vector<PeerTransferPtr> due_;
  std::mutex secrets_mutex_;
  std::map<std::string, std::string, std::less<>> secrets_;  ///< By peer.
};

/// Throws `invalid_argument` unless a runtime or a peer can have it.
void check_name(std::string_view name);

}  // namespace peerlane::transfer
