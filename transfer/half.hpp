#pragma once

#include <peerlane/status.hpp>
#include <peerlane/transfer.hpp>

#include <boost/intrusive/list_hook.hpp>
#include <boost/intrusive/set_hook.hpp>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "backend/backend.hpp"
#include "base/clock.hpp"
#include "transfer/account.hpp"
#include "views/manifest.hpp"
#include "views/selection.hpp"

namespace peerlane::transfer {

/// A place in the line of one id: a waiting half, or a run of failed ones.
struct Turn : boost::intrusive::list_base_hook<> {
  bool failed = false;
};

/// One side of a transfer, as the coordinator sees it.
struct Half : Turn {
  bool is_captured = false;  ///< It is part of a CUDA graph, and pairs for all its replays.
  Side side = Side::send;
  std::uint64_t id = 0;
  /// Within one runtime, only halves of one space pair. A node gives its clients theirs.
  std::uint64_t space = 0;
  Account* account = nullptr;  ///< Null for the runtime's own. It lasts while the half waits.
  std::size_t device_index = 0;
  Selection view;
  Manifest manifest;
  backend::Reach reach;
  std::optional<Route> insisted;
  Time posted;
  Time deadline = never;

  Time alarm;  ///< When `Deadlines` next has something to say of it.
  boost::intrusive::set_member_hook<> alarm_hook;
};

inline const char* name_of(Side side) { return side == Side::send ? "send" : "receive"; }
inline Side opposite(Side side) { return side == Side::send ? Side::receive : Side::send; }

}  // namespace peerlane::transfer
