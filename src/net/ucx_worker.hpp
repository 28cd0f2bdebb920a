#pragma once

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "base/clock.hpp"
#include "base/ownership.hpp"
#include "net/ucp_context.hpp"

namespace peerlane::net {

/// A UCX worker with one endpoint. UCX cannot take back a read, nor end what the other end has set
/// up here, so a link has a worker to itself, whose end stops everything. Confined to one thread.
class UcxWorker {
 public:
  /// Throws `unavailable`.
  explicit UcxWorker(const UcpContext& context);
  UcxWorker(const UcxWorker&) = delete;
  UcxWorker& operator=(const UcxWorker&) = delete;
  /// Fails the reads that have not succeeded.
  ~UcxWorker();

  // As `Fabric::Port` has them.
  [[nodiscard]] std::string address() const;
  void connect(const std::string& address);
  void read(Fabric::Read read, Fabric::Done done);
  void keep(std::shared_ptr<void> kept) { kept_.push_back(std::move(kept)); }

  /// False if nothing happened.
  bool progress();
  /// Whether nothing is under way, or has been for a while.
  [[nodiscard]] bool is_idle() const noexcept;
  [[nodiscard]] int descriptor() const noexcept { return descriptor_; }
  /// Has the descriptor tell of the next event. False if there is one already.
  [[nodiscard]] bool arm() const;

  /// It gets a moment of `progress` to let go of its requests.
  void close(const Failure& cause);
  [[nodiscard]] bool is_over() const noexcept;

 private:
  enum class State { open, lingering, closing };
  struct Pending {
    UcxWorker* worker = nullptr;
    RdmaRegionPtr into;
    Fabric::Done done;
    ucp_rkey_h key = nullptr;
    std::vector<void*> requests{};
    std::size_t pieces_left = 0;
    std::list<Pending>::iterator self{};
  };

  void issue(Pending& pending, const Fabric::Read& read);
  void take_outcome(Pending& pending, ucs_status_t status);
  void disconnect();
  static void release(Pending& pending);

  OwningThread thread_;
  const bool may_close_early_;
  ucp_worker_h worker_ = nullptr;
  int descriptor_ = -1;
  ucp_ep_h endpoint_ = nullptr;
  State state_ = State::open;
  Failure failure_;  ///< The first. Nothing more is issued then.
  std::list<Pending> pending_;
  std::list<Pending> succeeded_;  ///< In this round of `progress`.
  std::size_t pieces_under_way_ = 0;
  bool has_read_ = false;
  std::vector<std::shared_ptr<void>> kept_;
  std::string padded_key_;
  void* closing_ = nullptr;
  Time last_move_ = Clock::now();
  Time end_ = never;  ///< Of a state other than `open`.
};

}  // namespace peerlane::net
