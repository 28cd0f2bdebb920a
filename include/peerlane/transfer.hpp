#pragma once

#include <peerlane/future.hpp>
#include <peerlane/stream.hpp>
#include <peerlane/timeout.hpp>

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace peerlane {

/// How a transfer's bytes travel. May gain members.
enum class Route {
  direct,  ///< Within one context, or by peer access that has passed a checked probe.
  staged,  ///< Pipelined through pinned host memory.
  tcp,     ///< With a peer: the same, and over its sockets, which may be Unix ones.
  ipc,     ///< With a peer on this machine: the receiver maps the sender's memory, and pulls.
  ucx,     ///< With a peer, through UCX, which brings RDMA.
};

std::string_view to_string(Route route) noexcept;

/// What moves them. May gain members.
enum class Mover {
  copy,     ///< One of the driver's copies; on `host`, `memcpy`.
  copy_2d,  ///< One of its copies of rows.
  copy_3d,  ///< One of its copies of planes of rows.
  batch,    ///< Several of those.
  kernel,  ///< A gather and scatter kernel, perhaps shared with other transfers; on `host`, a loop.
};

std::string_view to_string(Mover mover) noexcept;

/// A route, and why it is the one.
struct RouteInfo {
  Route route = Route::direct;
  std::string reason{};
};

/// What a successful transfer did. Within one runtime, both halves get the same report.
struct Report {
  Route route = Route::direct;
  std::string reason{};
  std::uint64_t bytes = 0;
  /// From the call of the later half until settled, on the host's clock.
  std::chrono::nanoseconds time{};
  /// Of a `staged` transfer, what packs and unpacks its chunks.
  Mover mover = Mover::copy;
  /// The peer's, as `Runtime::peers` shows it; 0 within one runtime.
  std::uint64_t incarnation = 0;
};

/// Options of `send`, `receive` and `copy`.
struct TransferOptions {
  /// The half starts after what this stream holds at the call.
  Stream stream{};
  /// The runtime that holds the other half. Empty means this one; an unknown name is `not_found`.
  std::string peer{};
  /// Counted from the call; `forever` is allowed. A copy within one runtime that has begun runs to
  /// its end.
  Timeout timeout = Timeout::unless_lost(std::chrono::minutes(10));
  /// Insist on this route, or fail with `unavailable`.
  std::optional<Route> route{};
};

/// The future of a `send`, a `receive` or a `copy`.
class Transfer : public Future<Report> {
 public:
  /// As `Future::on_ready`, but the callback may take a `Transfer`.
  template <class Callback>
  void on_ready(Callback callback) const {
    ticket().on_ready(bound(std::move(callback), *this));
  }

  /// Fails this half and its partner, present or future, with `cancelled`. False if it came too
  /// late: the transfer had settled, or it is within one runtime and its copy had been handed to a
  /// device. It never waits for a peer; only for copies into wrapped memory that have begun.
  bool cancel() const { return ticket().cancel(); }  // NOLINT(modernize-use-nodiscard)
};

}  // namespace peerlane
