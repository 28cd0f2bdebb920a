#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <thread>

#include "base/mailbox.hpp"
#include "base/worker.hpp"
#include "client/request_table.hpp"
#include "net/pipe.hpp"

namespace peerlane::client {

/// A client's connection: it sends requests in call order, many to a system call, and settles them
/// as their answers come. Thread-safe.
class Link {
 public:
  using Bulk = std::span<const std::span<const std::byte>>;

  Link(std::unique_ptr<net::Pipe> pipe, std::string url);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link() { close(); }

  /// Before any request that may be long.
  void set_frame_limit(std::uint64_t bytes) noexcept { frame_limit_ = bytes; }

  /// Has taken `bulk` when it returns. If `confirmed`, it waits until the node has taken the
  /// request, and throws its refusal.
  RequestPtr post(RequestPtr request, std::string_view body, bool confirmed, Bulk bulk = {});
  /// Waits for the answer, and throws its failure.
  RequestPtr call(Type type, std::string_view body = {});
  /// Never waits.
  void release(std::uint64_t handle) noexcept;

  /// As `Service` has them.
  std::uint64_t on_peer(std::function<void(const PeerInfo&)> callback);
  void unsubscribe(std::uint64_t subscription);

  void sync(std::size_t device);
  [[nodiscard]] bool is_open();
  /// Whether any request has failed with `device_lost`.
  [[nodiscard]] bool has_seen_a_loss() const noexcept { return has_seen_a_loss_; }
  /// Fails later requests, has the node finish the earlier ones, and joins the threads.
  void close();

 private:
  Failure enter(Request& request, std::string_view body, bool confirmed, std::uint64_t bulk_bytes);
  void flush(Bulk bulk = {});
  void keep_writing();
  void keep_reading();
  void take_frame(const Header& header);
  void take_peer_change(std::uint64_t subscription, std::string_view body);
  void take_data(const Header& header);
  void take_answers(std::uint64_t serial, std::uint64_t count, const Failure& failure,
                    std::string_view body, bool refused);
  void settle(Request& request);

  const std::unique_ptr<net::Pipe> pipe_;
  const std::string url_;
  std::uint64_t frame_limit_ = 4096;
  Worker callbacks_{"pl-callbacks"};

  std::mutex write_mutex_;  ///< Before `mutex_`.
  std::string writing_;

  SpinMutex mutex_;
  std::string outbox_;
  std::uint64_t last_serial_ = 0;
  RequestTable requests_;
  Failure ended_;  ///< What new requests fail with.
  std::map<std::uint64_t, std::shared_ptr<std::function<void(const PeerInfo&)>>> subscribers_;
  std::uint64_t last_subscription_ = 0;

  std::vector<RequestPtr> answered_;  ///< The reader's.
  Doorbell bell_;
  std::atomic<bool> stopping_{false};
  std::atomic<bool> has_seen_a_loss_{false};
  std::once_flag closed_;
  std::thread writer_;
  std::thread reader_;
};

}  // namespace peerlane::client
