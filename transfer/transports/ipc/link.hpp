#pragma once

#include <memory>
#include <string>

#include "transfer/transports/ipc/exporter.hpp"
#include "transfer/transports/ipc/puller.hpp"

namespace peerlane::transfer {

/// The `ipc` route of one connection. All the session's frames go through its channel, whichever
/// route their transfers take. Guarded by the hub's mutex.
class IpcLink {
 public:
  /// `handle` takes the frames that are not this route's own.
  using Handle = std::function<void(const Frame&, std::string_view)>;

  IpcLink(Hub& hub, Carrier& carrier, Session& session, std::unique_ptr<net::Channel> channel,
          Handle handle);

  net::Channel& channel() noexcept { return *channel_; }
  Exporter& exporter() noexcept { return exporter_; }
  Puller& puller() noexcept { return puller_; }

  /// Handles the frames that have come. Throws what ends the connection.
  void read();
  /// Writes as much of the session's outbox as has room.
  void write();
  [[nodiscard]] bool is_flushed() const noexcept { return written_ == out_.size(); }
  void close();

 private:
  void dispatch(const Frame& frame, std::string_view body);

  Poller& poller_;
  Session& session_;
  const std::unique_ptr<net::Channel> channel_;
  const Handle handle_;
  Exporter exporter_;
  Puller puller_;
  std::string in_;
  std::string out_;
  std::size_t written_ = 0;
};

}  // namespace peerlane::transfer
