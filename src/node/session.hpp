#pragma once

#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "base/worker.hpp"
#include "client/codec.hpp"
#include "node/handle_table.hpp"
#include "node/response_writer.hpp"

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
    return is_writing_ || responses_.is_streaming();
  }

 private:
  using Decoder = client::Decoder;
  using Result = ResponseWriter::Result;

  // session.cpp
  void run();
  /// False after `close`. What it throws ends the connection.
  bool serve_next();
  void dispatch(Decoder in);
  void describe(Decoder& in);
  void identify(const std::string& name, const std::string& space, std::uint64_t pid);
  /// The two ways in which a request ends that is not refused: now, or with its operation.
  void answer(std::string body = {}) {
    responses_.send_frame({.type = client::Type::answer, .serial = request_.serial},
                          std::move(body));
  }
  template <class Submit>
  auto submit(Result result, Submit step) {
    responses_.expect(request_.serial, result);
    auto future = step();
    confirm();
    return future;
  }
  void confirm();
  /// For what may take long: its result answers the request, from another thread.
  void aside(std::function<std::string()> work);
  const Device& device_in(Decoder& in) const;
  Buffer buffer_in(Decoder& in) const { return handles_.buffer(in.next<client::Ref>()); }
  std::vector<Buffer> buffers_in(Decoder& in) const;

  // session_memory.cpp
  void allocate(Decoder& in);
  void answer_with(const Buffer& buffer);
  void make_view(Decoder& in);
  void write(Decoder& in);
  void read(Decoder& in);
  void fill(Decoder& in);

  // session_kernels.cpp
  void check_may_run(const Device& device) const;
  /// Any thread.
  [[nodiscard]] std::vector<Kernel> compile(const Device& device, const KernelSource& source,
                                            const std::vector<std::string>& entries) const;
  void build(Decoder& in);
  void launch(Decoder& in);
  void make_tensor_map(Decoder& in);

  // session_transfers.cpp
  /// Empty for the node itself, by whichever name.
  std::string peer_in(Decoder& in) const;
  template <class Submit>
  void submit_half(Result result, const PeerIds::Key& key, Submit step);
  void transfer(Decoder& in);
  void message(Decoder& in);
  void put_back(Decoder& in);
  void forget(Decoder& in);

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

  client::Header request_;
  std::uint64_t unread_bulk_ = 0;
  std::optional<LaunchThrottle::Permit>
      permit_;     ///< Held through the launches of one read of the socket.
  Failure fatal_;  ///< What a request has met that the connection cannot go on from.
  HandleTable handles_{node_};
  Halves halves_{node_};
  ResponseWriter responses_;
  std::optional<Worker> side_thread_;
  std::atomic<unsigned> side_jobs_{0};
  std::atomic<bool> is_writing_{false};
  std::atomic<bool> is_ending_{false};
  std::thread thread_;
};

}  // namespace peerlane::node
