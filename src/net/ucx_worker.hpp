#pragma once

#include <list>
#include <memory>
#include <string>

#include "base/clock.hpp"
#include "base/ownership.hpp"
#include "net/fabric.hpp"
#include "net/ucp.hpp"

namespace peerlane::net {

/// A UCX worker with one endpoint. UCX cannot take back a receive that has met its send, so a link
/// has a worker to itself, whose end stops everything. Confined to one thread.
class UcxWorker {
 public:
  /// Throws `unavailable`.
  explicit UcxWorker(ucp_context_h context);
  UcxWorker(const UcxWorker&) = delete;
  UcxWorker& operator=(const UcxWorker&) = delete;
  ~UcxWorker();

  [[nodiscard]] std::string address() const;
  void connect(const std::string& address);
  void send(std::uint64_t tag, Fabric::Bytes bytes, Done done);
  void receive(std::uint64_t tag, Fabric::Bytes bytes, Done done);

  /// False if nothing happened.
  bool progress();
  /// A descriptor that will tell of the next event, or -1 if there is one already.
  [[nodiscard]] int arm() const;
  [[nodiscard]] bool is_busy() const noexcept {
    return !requests_.empty() || closing_ != nullptr || lingers_;
  }

  /// No callback follows. It gets a moment of `progress` to let go of its requests.
  void close();
  [[nodiscard]] bool is_over() const noexcept {
    return end_ != never && !lingers_ && (!is_busy() || Clock::now() >= end_);
  }

 private:
  struct Request {
    UcxWorker* worker = nullptr;
    Fabric::Bytes bytes;
    Done done;
    std::shared_ptr<ucp_mem> registration{};
    void* handle = nullptr;
    std::list<Request>::iterator self{};
  };

  template <class Post>
  void start(Fabric::Bytes bytes, Done done, Post post);
  void disconnect();
  static void finish(void* request, ucs_status_t status);

  OwningThread thread_;
  ucp_context_h context_;
  ucp_worker_h worker_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  Failure broken_;
  std::list<Request> requests_;
  std::list<Request> spent_;  ///< UCX may look at a registration after the callback has returned.
  const Request* posting_ = nullptr;
  void* closing_ = nullptr;
  Time end_ = never;
  std::uint64_t successes_ = 0;
  bool lingers_ = false;
};

}  // namespace peerlane::net
