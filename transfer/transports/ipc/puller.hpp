#pragma once

#include "transfer/transports/ipc/imports.hpp"

namespace peerlane::transfer {

/// The receiving side of `ipc` on one connection: it finds each receive's route, and copies its
/// bytes. Guarded by its peer's lock.
class Puller {
 public:
  Puller(Link& link, IpcThreads& threads)
      : link_(link),
        imports_(link, threads, [this](const PeerTransferPtr& each) { advance(each); }) {}

  /// For a receive that is ready on both sides.
  void serve(const PeerTransferPtr& receive);
  void take_relayed(const Frame& frame, std::string_view body);
  Imports& imports() noexcept { return imports_; }

 private:
  /// Goes as far as it can, and is called again once what it has asked for has come.
  void advance(const PeerTransferPtr& receive);
  /// Nothing while it waits, or once it has set `Pull::relayed`.
  std::optional<Selection> find_source(const PeerTransferPtr& receive);
  static device::Move plan(const PeerTransfer& receive, Selection to, Selection from);

  Link& link_;
  Session& session_ = link_.session;
  Imports imports_;
};

}  // namespace peerlane::transfer
