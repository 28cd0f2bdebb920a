#pragma once

#include "transfer/transports/ipc/imports.hpp"

namespace peerlane::transfer {

/// The receiving side of `ipc` on one connection: it finds each receive's route, and copies its
/// bytes. Guarded by the hub's mutex.
class Puller {
 public:
  Puller(Hub& hub, Carrier& carrier, Session& session, net::SideSocket& socket)
      : carrier_(carrier),
        session_(session),
        imports_(hub, carrier, session, socket,
                 [this](const PeerTransferPtr& each) { advance(each); }) {}

  /// For a receive that is ready on both sides. It goes as far as it can, and is called again once
  /// what it has asked for has come.
  void advance(const PeerTransferPtr& receive);
  void take_relayed(const Frame& frame, std::string_view body);
  Imports& imports() noexcept { return imports_; }

 private:
  /// Nothing while it waits, or once it has set `pull.relayed`.
  std::optional<Selection> find_source(const PeerTransferPtr& receive);
  static device::Move plan(const PeerTransfer& receive, Selection to, Selection from);

  Carrier& carrier_;
  Session& session_;
  Imports imports_;
};

}  // namespace peerlane::transfer
