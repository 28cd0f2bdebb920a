#pragma once

#include <peerlane/runtime.hpp>

#include "runtime/local_memory.hpp"
#include "runtime/peer_operation.hpp"
#include "runtime/rank_calls.hpp"
#include "transfer/coordinator.hpp"
#include "transfer/peer/peers.hpp"

namespace peerlane::runtime {

/// Turns sends, receives and messages into operations, and stands between the coordinator, which
/// pairs them, and the scheduler, which orders them. Thread-safe.
///
/// A half takes its turn and its place in the graph under one hold of the scheduler's lock.
class Transfers final : private Scheduler::Pairer {
 public:
  Transfers(Scheduler& scheduler, scheduler::OperationStore& store, transfer::Peers& peers,
            transfer::RouteTable routes, const Limits& limits);

  // Each returns a reference for the caller's future, and throws if the half may not take a turn.
  Operation* transfer(Side side, std::uint64_t id, detail::View view,
                      const TransferOptions& options, Tenant* tenant);
  Operation* copy(detail::View from, detail::View to, const TransferOptions& options,
                  Tenant* tenant);
  /// `any` is some device.
  Operation* message(DeviceState& any, Side side, std::uint64_t id,
                     std::span<const std::byte> bytes, const MessageOptions& options,
                     Tenant* tenant);

  // The steps of those, for one-sided access and for plans.
  static void check_copy(const transfer::Peers& peers, const TransferOptions& options);
  template <class Kind = TransferOperation>
  Draft<Kind> make_half(Side side, std::uint64_t id, detail::View view,
                        const TransferOptions& options, const Tenant* tenant) {
    const LocalMemory& memory = memory_of(view);
    auto half = store_.make<Kind>(memory.state, side, id,
                                  view.layout != nullptr ? reach_of(view) : memory.region.reach,
                                  view.selection(), options, tenant);
    touch(*half, view, side == Side::send, side == Side::receive, view_pieces_);
    if (view.manifest != nullptr) half->manifest = *view.manifest;
    if (view.layout != nullptr) memory.state.server.copier.prepare(half->view);
    return half;
  }
  /// `view` is the half's.
  Operation* post_to_peer(Draft<PeerOperation> half, detail::View view, Stream stream,
                          Tenant* tenant);
  Operation* submit_to_peer(Draft<PeerOperation> draft, Preparation preparation);
  /// Two halves that pair with each other alone. The caller gets the future of the `face`, and the
  /// `gated` one starts after the preparation's gate.
  Operation* submit_pair(Draft<TransferOperation> send_draft,
                         Draft<TransferOperation> receive_draft, Side face, Side gated,
                         Preparation preparation);

  bool cancel(TransferOperation& half);
  // As `RankCalls` has them.
  void expire_in(TransferOperation& half, std::chrono::nanoseconds span);
  void abandon_ids(IdRange ids, std::string_view peer, const Failure& cause, bool even_paired);
  // As `Hosting` has them.
  void abandon(TransferOperation& half, const Failure& cause, bool even_paired);
  bool end_space(std::uint64_t space, bool keep_messages);
  void forget(std::uint64_t id, std::string_view peer, std::uint64_t space);

  /// Guarded by the scheduler's lock, but for what is constant.
  transfer::Coordinator& coordinator() noexcept { return coordinator_; }
  [[nodiscard]] const transfer::RouteTable& routes() const noexcept {
    return coordinator_.routes();
  }
  void add_to(Stats& stats);
  /// Refuses all later calls, fails the unpaired halves, and waits until everything has settled.
  void close();

 private:
  using Section = Scheduler::Section;

  Operation* submit_local(Draft<TransferOperation> draft, Preparation preparation);
  /// As `PeerTransfer::hold_view`.
  std::function<void()> hold_memory(const Operation& send);
  /// In place of `Scheduler::prepare`.
  Preparation prepare_for_peer(PeerOperation& half, Stream stream, Tenant* tenant);
  Operation* submit_to_any(Draft<PeerOperation> draft, Preparation preparation);
  /// Chooses the route and the mover, or returns why the two cannot pair.
  Failure plan(Section& section, TransferOperation& one, TransferOperation& other);
  /// For a half that has just entered, unless it has no need.
  void set_deadline(Section& section, TransferOperation& half);
  /// Has the peer's frames sent once the lock is released.
  void flush_later(Section& section, const transfer::PeerPtr& peer) const;
  /// False if it is over there already.
  bool abort_at_peer(Section& section, const PeerOperation& half, const Failure& cause) const;
  void take_ended(std::span<const transfer::PeerTransferPtr> ended);

  /// False if it is too late.
  bool stop(Section& section, TransferOperation& half, const Failure& cause);
  /// For a half whose owner is closing: stops it unless it is paired. One with a peer then has a
  /// limited time.
  void wind_up(Section& section, TransferOperation& half, const Failure& cause);
  void shorten_deadline(TransferOperation& half, Time deadline);
  /// As `Deadlines` calls it.
  Time look_at_deadlines();

  void on_start(Section& section, Operation& operation) override;
  void on_failed(Section& section, Operation& operation, const Failure& cause) override;
  void on_succeeded(Operation& operation) override;
  void on_release(Operation& operation) override;

  Scheduler& scheduler_;
  scheduler::OperationStore& store_;
  transfer::Peers& peers_;
  const std::uint64_t view_pieces_;
  const backend::Trace trace_;

  // Guarded by the scheduler's lock.
  alignas(cache_line) std::array<std::uint64_t, 5> bytes_moved_{};  ///< By `Route`.
  transfer::Fallbacks fallbacks_;                                   ///< By the two devices.
  const transfer::Peer* flushed_by_caller_ = nullptr;               ///< Within one call.
  Time quiet_until_;  ///< One warning of a long wait speaks for all that fall due within a second.
  transfer::Coordinator coordinator_;
};

/// Throws `resource_limit` if a message cannot have so many bytes.
void check_message_size(std::uint64_t bytes);

}  // namespace peerlane::runtime
