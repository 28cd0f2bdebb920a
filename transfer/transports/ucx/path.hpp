#pragma once

#include <optional>
#include <string>

#include "transfer/transports/ucx/context.hpp"

namespace peerlane::transfer {

/// The UCX link beside one connection. Either end opens it when it has something to read, and it
/// counts as open once this end has read the other's probe. Closing it is the only way to stop a
/// read, so it has *generations*. Guarded by its peer's lock.
class UcxPath {
 public:
  struct Events {
    /// What the port must keep until the peer can read no more.
    std::function<std::shared_ptr<void>()> on_closing;
    std::function<void()> on_open;
    /// The peer has closed a generation on purpose, which explains the reads that failed on it.
    std::function<void()> on_interruption;
    /// It is closed, and has a `setback`.
    std::function<void(const Failure&)> on_failure;
  };

  UcxPath(Link& link, UcxContext& shared, Events events)
      : link_(link), shared_(shared), events_(std::move(events)) {}

  [[nodiscard]] bool is_open() const noexcept { return is_open_; }
  /// Whether a probe has ever crossed.
  [[nodiscard]] bool is_proven() const noexcept { return is_proven_; }
  [[nodiscard]] std::uint64_t generation() const noexcept { return generation_; }
  /// Only while it is open.
  [[nodiscard]] net::Fabric::Port& port() const noexcept { return *port_; }
  /// Why it has failed, until it is open again.
  [[nodiscard]] std::optional<RouteReason> setback() const noexcept { return setback_; }
  /// Whether the pause after a failure has passed.
  [[nodiscard]] bool may_retry() const noexcept { return Clock::now() >= retry_at_; }

  /// How long a probe or a read may take.
  [[nodiscard]] std::chrono::nanoseconds timeout() const noexcept {
    return std::max<std::chrono::nanoseconds>(link_.terms.silence, Probe::timeout);
  }

  /// Unless it is open or opening.
  void open();
  /// Stops the reads of both ends, and tells the peer. `is_broken` if a read has failed.
  void close(bool is_broken);
  /// The same, with a setback for both ends.
  void fail(RouteReason reason, const Failure& cause);
  void take_address(const Frame& frame, std::string_view body);
  /// Without a word to the peer.
  void drop();

 private:
  struct Other {
    Address probe = 0;
    std::string key;
    std::string address;
  };

  /// As `Link::guarded`, but only while this generation lasts.
  net::Done while_current(net::Done step);
  void begin(std::uint64_t generation);
  void probe();
  void set_back(RouteReason reason, const Failure& cause);

  Link& link_;
  UcxContext& shared_;
  const Events events_;
  std::uint64_t generation_ = 0;
  std::unique_ptr<net::Fabric::Port> port_;
  bool is_announced_ = false;
  std::optional<Other> other_;
  bool is_open_ = false;
  bool is_proven_ = false;
  /// One failure may only mean that the peer has closed the link, and its frame is on the way.
  bool has_probe_failed_ = false;
  std::shared_ptr<net::Done> deadline_;
  std::optional<RouteReason> setback_;
  std::chrono::milliseconds pause_{};
  Time retry_at_;
};

}  // namespace peerlane::transfer
