#pragma once

#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "node/request.hpp"

namespace peerlane::node {

/// A client as the node's status and metrics show it.
struct ClientState {
  std::uint64_t number = 0;
  std::string name;
  std::string space;
  std::uint64_t pid = 0;  ///< 0 if it is not known.
  std::string origin;
  std::chrono::nanoseconds age{};
  std::uint64_t memory_bytes = 0;
  std::uint64_t handles = 0;
  std::uint64_t kernels = 0;
  std::uint64_t operations = 0;
  std::uint64_t halves = 0;
  std::chrono::nanoseconds oldest_half{};
};

/// One client's connection. Its requests run in order on a thread of its own, since a call to the
/// runtime may wait, and must hold up no other client.
class Session {
 public:
  /// Calls `on_end` last, on that thread; it may be destroyed from then on.
  Session(NodeState& node, std::unique_ptr<net::Pipe> pipe, std::chrono::nanoseconds beat,
          std::uint64_t number, std::string origin, bool only_looks, std::function<void()> on_end);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { thread_.join(); }

  // Thread-safe.
  ClientState state();
  /// Once its operations have their answers.
  void send_away(const Failure& cause) {
    responses_.end_with({.type = client::Type::goodbye}, cause);
  }
  void give_up() { responses_.give_up(); }
  void stop_with_peers(const Failure& cause) { halves_.stop_with_peers(cause); }
  void cut_off() noexcept { pipe_->shut(); }
  /// Whether an operation of its waits for its socket.
  [[nodiscard]] bool is_streaming() const noexcept {
    return bulk_.is_reading || responses_.is_streaming();
  }

 private:
  void run();
  /// False after `close`. What it throws ends the connection.
  bool serve_next();
  /// Serves the requests that are one call of the runtime's, and passes the others on.
  void dispatch(Request& request);
  void describe(Request& request);
  void identify(const std::string& name, const std::string& space, std::uint64_t pid);

  NodeState& node_;
  const std::unique_ptr<net::Pipe> pipe_;
  const Time since_ = Clock::now();
  const std::uint64_t number_;
  const std::string origin_;
  const bool only_looks_;
  const std::function<void()> on_end_;
  /// Its own thread sets these, and the writer's account and space, under the mutex.
  std::mutex identity_mutex_;
  std::string space_name_;
  std::uint64_t pid_ = pipe_->remote_pid();

  client::Header header_;
  BulkInput bulk_{*pipe_};
  /// Held through the launches of one read of the socket.
  std::optional<LaunchThrottle::Permit> permit_;
  HandleTable handles_{node_};
  Halves halves_{node_};
  ResponseWriter responses_;
  SideJobs side_jobs_{responses_};
  std::thread thread_;
};

}  // namespace peerlane::node
