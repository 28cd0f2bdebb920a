#pragma once

#include <peerlane/transfer.hpp>

#include <cstdint>
#include <optional>
#include <set>
#include <tuple>

#include "base/failure.hpp"

namespace peerlane::transfer {

/// Why a transfer with a peer goes as it does. The wire has these numbers.
enum class RouteReason : std::uint8_t {
  behind_tcp,
  behind_unix,
  asked_for_tcp,
  apart,
  other_kind,
  no_peer_access,
  gpu_out_of_reach,
  wrong_probe,
  no_relay,
  mapped,
  mapped_across,
  unexportable,
  mapping_refused,
  mapping_limit,
  too_scattered,
  asked_for_ucx,
  rdma,
  ucx_not_built,
  ucx_failed,
  pushed,
  pushed_across,
  staged,
  served,
  slow_probe,
  no_adapter,
  ucx_with_tls,
  ucx_not_loaded,
  ucx_not_started,
  ucx_silent_probe,
  ucx_wrong_probe,
};

/// How a pair's bytes go, and why. Within a runtime `RouteTable` says that, and with a peer the
/// receiver's transports do.
struct RouteChoice {
  static RouteChoice of(RouteReason why) noexcept;
  /// From the wire, where a later release may have more reasons.
  static RouteChoice of(Route route, bool relayed, std::uint64_t why) noexcept;

  /// What the pair fails with if it insists on another route; or null. `peerlane selftest` knows it
  /// by its words.
  [[nodiscard]] Failure refusal(std::optional<Route> insisted) const {
    if (insisted.value_or(route) == route) return {};
    return make_failure(Errc::unavailable,
                        "the route {} was insisted on, but {}; leave `.route` out",
                        to_string(*insisted), reason);
  }

  Route route = Route::tcp;
  const char* reason = "";  ///< A literal, so that a report outlives everything.
  bool fallback = false;    ///< Slower than what such a pair could have.
  bool relayed = false;     ///< On `ipc`: in chunks, through a buffer that can be mapped.
  bool pulls = false;       ///< On `direct`: it is the receiver's GPU that copies.
  /// On `ipc`: the early side's stage, or else a relay, is shared host memory.
  bool through_host = false;
};

/// The slow ways that the log has told of, so that it tells of each once.
class Fallbacks {
 public:
  /// `from` and `to` are any numbers for the two ends, and `reason` is a literal.
  bool is_new(std::size_t from, std::size_t to, const char* reason) {
    return known_.insert({from, to, reason}).second;
  }

 private:
  std::set<std::tuple<std::size_t, std::size_t, const char*>> known_;
};

}  // namespace peerlane::transfer
