#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "device/device_server.hpp"
#include "transfer/half.hpp"
#include "transfer/route_choice.hpp"
#include "views/remote_view.hpp"

namespace peerlane::device {
class CapturedHalf;
}

namespace peerlane::net {
struct RdmaRegion;
}

namespace peerlane::transfer {

class Peer;
class Poller;
class Session;
struct Batch;
struct Exposure;
struct PeerTransfer;

/// Where a half's bytes lie, as its partner is told. The wire has these numbers.
struct Place {
  enum class Kind : std::uint8_t { hidden, segment, layout, relay, host_stage, host_relay };
  /// What keeps the half from being ready.
  enum class State : std::uint8_t { behind_stream, ready, held_back };

  Kind kind = Kind::hidden;
  std::uint8_t device = 0;
  bool is_staged = false;
  State state = State::behind_stream;
  std::uint64_t id = 0;      ///< Of the segment or the layout.
  std::uint64_t offset = 0;  ///< Within it.
};

/// Memory that stands in for all of a half's view, so that its partner can finish without it.
struct Stage {
  enum class Kind : std::uint8_t {
    pinned,         ///< Only this process reaches it, and it moves in chunks.
    on_device,      ///< The peer maps it, or reads it by RDMA.
    shared_pinned,  ///< The peer maps it.
  };

  explicit operator bool() const noexcept { return memory != nullptr; }
  [[nodiscard]] bool is_pinned() const noexcept { return memory && kind == Kind::pinned; }
  /// Whether the peer takes it in place of the half's own memory.
  [[nodiscard]] bool is_lent() const noexcept { return kind != Kind::pinned; }

  std::shared_ptr<std::byte> memory;
  Kind kind = Kind::pinned;
  bool has_begun = false;  ///< Of a send: its copies have been submitted.
  /// For each piece. Of a send, 1 once it is filled; of a receive, the chunks that have come.
  boost::container::small_vector<std::uint32_t, 1> progress{};
  std::function<void()> on_piece{};  ///< Unless it is empty, it is called as one is filled.
};

/// What a transport keeps with a transfer, for as long as anything touches it.
struct TransportState {
  TransportState() = default;
  TransportState(const TransportState&) = delete;
  TransportState& operator=(const TransportState&) = delete;
  virtual ~TransportState() = default;

  /// The half is over. If the peer may still be writing to it, this must count that among its
  /// `copies_under_way`.
  virtual void stop(const std::shared_ptr<PeerTransfer>& /*half*/) {}
};

/// What a `get`, a `put` or a look-up has beyond a half.
struct Access {
  enum class Phase : std::uint8_t {
    posted,     ///< It may yet be made through a mapping, or is being made so.
    declined,   ///< It cannot, and is for the owner once it is ready.
    asked,      ///< A `get` or a look-up that awaits the owner's answer.
    paired,     ///< The session's `Sends` or `Receives` has it, like any half.
    notifying,  ///< Its bytes have landed.
  };

  [[nodiscard]] const detail::Exposed& exposed() const noexcept {
    return found ? *found : *remote.exposed;
  }

  /// Constant. Of a look-up it has only the name.
  detail::RemoteView remote;
  bool is_look_up = false;
  std::shared_ptr<PeerTransfer> notification{};    ///< A message that is not yet offered, or null.
  std::shared_ptr<const detail::Exposed> found{};  ///< By a look-up.
  Phase phase = Phase::posted;
  bool is_under_way = false;
  RouteReason why_served = RouteReason::served;  ///< For its report, if the owner relays it.
};

/// This runtime's half of a transfer or a message with a peer. Its creator fills in the first group
/// of members, and a peer's lock guards the rest until it has ended.
struct PeerTransfer : Half, std::enable_shared_from_this<PeerTransfer> {
  /// Gives one of its copies to its device, on a seat if it has one. `group` is as for
  /// `Steps::reserve`.
  void submit(device::Move&& move, const void* group = nullptr);
  /// Within its call: makes sure of seats for so many copies, unless it is held back.
  void reserve_seats(std::uint64_t copies, const void* group = nullptr);

  void set_partners_state(Place::State state);

  void stamp(Time& time) const noexcept {
    if (is_timed.load(std::memory_order_relaxed)) time = Clock::now();
  }

  /// Such a half takes no turn.
  [[nodiscard]] bool is_one_sided() const noexcept { return access || is_served; }
  [[nodiscard]] bool is_look_up() const noexcept { return access && access->is_look_up; }

  /// Of a copy between its view and memory of its device.
  [[nodiscard]] backend::Ends ends() const {
    const backend::Context* const device = &server->context();
    const backend::Context* const own = reach.is_pinned ? nullptr : device;
    return side == Side::send ? backend::Ends{device, own} : backend::Ends{own, device};
  }

  std::string peer;
  bool is_message = false;
  /// Of a send past the queue limit, which only the other side can tell whether to admit.
  bool only_if_awaited = false;
  bool awaits_lost_peer = false;  ///< As its `Timeout` says.
  std::string message;
  std::optional<Access> access;
  /// Null unless it stands for one. Its creator then also sets `incarnation`.
  std::shared_ptr<const Batch> batch;
  /// If it `is_captured`. Such a half is never ready, and lasts until its pair fails or either
  /// graph is gone.
  std::shared_ptr<device::CapturedHalf> captured;
  /// The library has made it, as the partner of a peer's access. It has `exposure` until no copy
  /// touches that any more.
  bool is_served = false;
  std::shared_ptr<const Exposure> exposure;
  PeerTransfer* notifies_of = nullptr;  ///< Of a notification: the access that ends with it.
  device::DeviceServer* server = nullptr;
  std::shared_ptr<device::StepTable> table;  ///< Of its view.
  Poller* poller = nullptr;  ///< Set if a thread that waits for it should stand in for that.
  void* owner = nullptr;     ///< For `PeerContext::on_ended`. Without, it is not reported.
  /// Finds the ranges that hold its view, by address; none unless a peer can map them all. It may
  /// call the driver, and only its call uses it.
  std::function<memory::Registrations()> find_segments;
  /// Only of a small send of one run, whose memory the runtime can keep: keeps that, even past the
  /// send's end, until its result is called. For while a copy is under way, and under no lock.
  std::function<std::function<void()>()> hold_view;

  // For any thread.
  /// It is ready once these have opened: the graph's, and that of the caller's stream.
  std::atomic<unsigned> gates{1};
  std::atomic<bool> is_over{false};      ///< It has failed, so its copies are of no use.
  std::atomic<bool> is_timed{false};     ///< A timeline wants its `ready_at` and `begun_at`.
  std::atomic<std::uint64_t> waiter{0};  ///< The last that a stream waits for it by.
  std::weak_ptr<Peer> carrier;           ///< Set before the graph's gate opens.

  Session* session = nullptr;  ///< Null once it is over.
  std::uint64_t serial = 0;
  bool is_ready = false;  ///< All the work before it has finished.
  bool is_paired = false;
  bool is_cleared = false;  ///< The same of its partner.
  bool is_pulled = false;   ///< Its bytes are in place, if the source was held.
  bool is_eager = false;    ///< Of a send: its bytes go by tcp, without waiting for the receiver.
  std::optional<RouteChoice> choice;
  Mover mover = Mover::copy;  ///< Of a receive that pulls from the source itself.
  Failure outcome;
  /// Set once its owner is closing: what it fails with, unless it ends in time.
  Failure closing;
  Time paired_at;
  Time ready_at;
  Time begun_at;                  ///< When it was both ready and cleared.
  std::uint64_t session_id = 0;   ///< Once paired. Its partner has the same.
  std::uint64_t incarnation = 0;  ///< The peer's, once paired.
  std::string sender;             ///< Of a message that it has received.

  /// The call that posts it has not returned, and will still queue what steps it needs.
  bool is_in_call = true;
  bool expects_partner = false;  ///< Its call has found its partner waiting.
  bool pushes = false;           ///< The sender is the one that maps the other's memory.
  std::uint64_t posting =
      0;  ///< The number under which the receive's place was told; a send guesses it.
  std::uint64_t grant = 0;  ///< Of a push: its claim, as the wire has it.
  Place place;
  Place partners_place;
  memory::Registrations segments;  ///< Of `place`.
  Stage stage;
  /// Holds its view or its stage, if an RDMA adapter can reach that.
  std::shared_ptr<const net::RdmaRegion> region;
  boost::container::small_vector<device::Steps::Seat, 1> seats;
  std::unique_ptr<TransportState> transport_state;

  std::uint64_t chunks = 0;   ///< That have been started; or of a receive, landed.
  std::vector<bool> arrived;  ///< For each chunk of a receive.
  unsigned copies_under_way = 0;
};

using PeerTransferPtr = std::shared_ptr<PeerTransfer>;

}  // namespace peerlane::transfer
