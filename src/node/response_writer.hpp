#pragma once

#include <deque>
#include <functional>
#include <future>
#include <thread>

#include "base/mailbox.hpp"
#include "client/wire.hpp"
#include "net/pipe.hpp"
#include "node/halves.hpp"

namespace peerlane::node {

/// All that a node says to one client, on a thread of its own: the client's other thread may be
/// inside the runtime, and no thread of the runtime's may wait for a socket. Thread-safe.
class ResponseWriter final : public scheduler::Tenant {
 public:
  /// What an operation's answer has.
  enum class Result : std::uint64_t {
    nothing,
    report,
    counted_report,   ///< The one of a transfer's that the metrics take.
    nothing_of_half,  ///< Of a `send_message`, or a run.
    message,
    time,
    exposure,
    answered,  ///< Its request has had its answer, whatever becomes of it.
  };

  /// It says something at least each `beat`.
  ResponseWriter(NodeState& node, net::Pipe& pipe, Halves& halves, std::chrono::nanoseconds beat);
  ResponseWriter(const ResponseWriter&) = delete;
  ResponseWriter& operator=(const ResponseWriter&) = delete;
  ~ResponseWriter();

  // The client's thread.
  /// Of the operations that it submits next.
  void expect(std::uint64_t serial, Result result) noexcept {
    tag = serial << 3 | static_cast<std::uint64_t>(result);
  }
  /// For `Hosting::read_streaming`.
  std::function<void(runtime::StreamingRead&)> stream_as(std::uint64_t serial);
  /// Before each request: waits while the client is far behind with taking its answers.
  void keep_pace();
  /// After its last operation: waits until each has its answer.
  void await_answers();

  void send_frame(client::Header header, std::string body = {});
  /// Sends `peer_change` frames for that subscription. It may be called after this has ended.
  std::function<void(const PeerInfo&)> peer_changes(std::uint64_t subscription);
  void send_failure(client::Header header, const Failure& cause);
  /// Once every operation has its answer, it says that, shuts the pipe, and says no more.
  void end_with(client::Header header, const Failure& cause);
  /// The last word no longer waits for those answers.
  void give_up();
  /// After `end_with`, and the last operation: waits until each has settled.
  void join();

  [[nodiscard]] std::uint64_t unanswered() const noexcept { return entered - handled_; }
  [[nodiscard]] bool is_streaming() const noexcept { return open_streams_ > 0; }

 private:
  struct Settled {
    std::uint64_t tag;
    detail::Completion* operation;  ///< With a reference; null if it has simply succeeded.
  };
  /// Fetches may post to it from a server's thread as the writer ends.
  struct Post {
    Doorbell bell;
    Mailbox<Settled> settled{bell};
    Mailbox<std::function<void()>> tasks{bell};
  };
  struct Stream {
    runtime::StreamingRead* source;
    std::uint64_t serial;
    std::vector<std::uint64_t> sizes;
    std::size_t part = 0;  ///< What to fetch next, with the offset.
    std::uint64_t offset = 0;
    std::size_t holders = 1;  ///< Its fetches, and its place in the line.
    Failure failure{};
  };
  using StreamPtr = std::shared_ptr<Stream>;

  void settled(detail::Completion& operation, std::uint64_t its_tag) override;

  // On its thread.
  void run();
  void answer(const Settled& note);
  void fetch_more();
  void deliver(Stream& stream, client::Header header, const Bytes& bytes, const Failure& failure);
  static void let_go(Stream& stream, std::atomic<std::size_t>& open_streams);
  void append(client::Header header, std::string_view body);
  void append_failure(client::Header header, const Failure& cause);
  void append_success(std::uint64_t serial);
  void write(std::string_view bytes);
  void flush();

  NodeState& node_;
  net::Pipe& pipe_;
  Halves& halves_;
  const std::chrono::nanoseconds beat_;
  const std::shared_ptr<Post> post_ = std::make_shared<Post>();
  std::atomic<std::uint64_t> backlog_{0};  ///< In bytes, roughly, since it last looked.
  std::atomic<std::uint64_t> handled_{0};
  std::atomic<std::size_t> open_streams_{0};

  std::string out_;
  std::optional<client::Header> run_;  ///< Successes in a row, which follow `out_`.
  Time next_beat_;
  bool has_given_up_ = false;
  Failure broken_;
  std::function<void()> last_word_;
  std::optional<std::promise<void>> all_answered_;
  bool is_joined_ = false;
  std::deque<StreamPtr> streams_;  ///< They take turns.
  std::uint64_t fetching_bytes_ = 0;
  std::thread thread_;
};

}  // namespace peerlane::node
