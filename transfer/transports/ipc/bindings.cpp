#include "transfer/transports/ipc/bindings.hpp"

#include "base/log.hpp"
#include "device/captured_half.hpp"
#include "transfer/peer/peer_context.hpp"
#include "transfer/transports/ipc/place.hpp"
#include "transfer/transports/ipc/relays.hpp"

namespace peerlane::transfer {

/// How far one half has come.
struct Binding {
  static Binding& of(const PeerTransfer& half) { return *IpcState::of(half).binding; }

  std::shared_ptr<const void> connection;  ///< Names the one that it was prepared for.
  std::shared_ptr<const void> peers_pin;
  std::shared_ptr<Bindings::Lent> own = std::make_shared<Bindings::Lent>();
  std::optional<std::uint64_t> partners_gate{};
  std::shared_ptr<const void> receipt{};
  Address partners_stage = 0;
  bool is_mapping = false;  ///< The partner's stage, or else it is making one in its place.
  bool has_sent = false;    ///< A `bind`.
  bool is_active = false;
};

namespace {

/// What a half keeps for as long as its GPU may touch the stage or its partner's gate.
struct Hold {
  std::shared_ptr<const void> receipt;
  /// Its release tells the same as the receipt, once the connection has ended.
  std::shared_ptr<const PeersBoard> board;
  std::shared_ptr<const void> pin;
  std::shared_ptr<std::byte> own_stage;
  ImportPtr partners_stage;
};

/// Even an empty pair has a stage, so that it is bound like any other.
std::uint64_t stage_bytes(const PeerTransfer& half) {
  return std::max<std::uint64_t>(half.view.size(), 1);
}

Failure no_room_for(const PeerTransfer& half) {
  return make_failure(
      Errc::out_of_memory,
      "a captured pair needs a stage of its {} bytes that both sides map, and there is no room; "
      "free memory, or destroy graphs",
      half.view.size());
}

}  // namespace

/// Those of this end's board. Thread-safe, since a graph may outlast the connection.
class Bindings::Gates : public std::enable_shared_from_this<Gates> {
 public:
  explicit Gates(std::shared_ptr<const OwnBoard> board) : board_(std::move(board)) {}

  std::shared_ptr<kernels::Gate> take() {
    const std::lock_guard lock(mutex_);
    if (free_.empty() && used_ == Board::gate_count)
      raise(Errc::resource_limit, "there are {} captured halves with this peer; destroy graphs",
            used_);
    if (free_.empty()) free_.push_back(&board_->mapped.words().gates[used_++]);
    kernels::Gate* const gate = free_.back();
    free_.pop_back();
    return {gate, [self = shared_from_this()](kernels::Gate* ended) {
              const std::lock_guard again(self->mutex_);
              self->free_.push_back(ended);
            }};
  }

 private:
  const std::shared_ptr<const OwnBoard> board_;
  SpinMutex mutex_;
  std::vector<kernels::Gate*> free_;
  std::uint32_t used_ = 0;
};

Bindings::Bindings(Link& link, IpcContext& shared, std::shared_ptr<const Neighbour> neighbour,
                   Exporter& exporter, Imports& imports, const EarlySide& early)
    : link_(link),
      shared_(shared),
      neighbour_(std::move(neighbour)),
      exporter_(exporter),
      imports_(imports),
      early_(early),
      gates_(std::make_shared<Gates>(neighbour_->own_board)) {}

void Bindings::pin_boards(backend::Context& context) {
  shared_.pin(neighbour_->own_board, context);
  const std::lock_guard lock(pinning_);
  if (peers_pin_) return;
  // The pin ends before the mapping.
  using Pinned = std::pair<std::shared_ptr<const MappedBoard>, std::shared_ptr<void>>;
  const std::shared_ptr<const MappedBoard>& board = neighbour_->board->mapped;
  peers_pin_ =
      shared_.with_end_at_trim(std::make_shared<Pinned>(board, context.pin(board->extent())));
}

bool Bindings::place_in(PeerTransfer& half, std::shared_ptr<std::byte> stage, bool on_host) {
  if (!stage) return false;
  const Extent extent{address_of(stage.get()), address_of(stage.get()) + stage_bytes(half)};
  const memory::Registration range = half.server->registry->find(extent);
  if (range.sharing == backend::Sharing::none) return false;
  half.segments = {range};
  half.place = place_of(half.segments, {extent});
  half.place.is_staged = true;
  if (on_host) half.place.kind = Place::Kind::host_stage;
  Binding::of(half).own->stage = std::move(stage);
  return true;
}

void Bindings::prepare(PeerTransfer& half) {
  backend::Context& context = half.server->context();
  if (!neighbour_->has_device(false))
    raise(Errc::invalid_argument,
          "{} has no GPU, so its half cannot be captured; transfer outside the capture",
          quote(session_.peer()));
  pin_boards(context);
  half.transport_state = std::make_unique<IpcState>();
  IpcState::of(half).binding = std::make_shared<Binding>(Binding{gates_, peers_pin_});
  half.captured->set_gate(Binding::of(half).own->gate = gates_->take());

  bool needs_host = false;
  link_.locked(true, [&] { needs_host = needs_host_ || early_.expects_detour(half); });
  const auto stage = [&](bool on_host) {
    return place_in(half, shared_.captured_stage(context, stage_bytes(half), on_host), on_host);
  };
  // Where a GPU's memory cannot be exported, its pool has made none to probe either.
  const IpcContext::Probes* const probes = shared_.probes_of(context);
  if (!stage(needs_host || probes == nullptr || !probes->segment)) raise(no_room_for(half));
  const Exporter::Item item = Exporter::segment_of(*half.server->registry, half.segments[0]);
  bool is_lacking = false;
  link_.locked(false, [&] { is_lacking = exporter_.lacks(item.kind, item.id); });
  if (is_lacking) exporter_.open_ahead(half, item);
}

Transport::Rest Bindings::commit(const PeerTransfer& half, bool must_end) const {
  if (must_end) return {};
  if (!half.is_paired) return {half.side == Side::receive || session_.sends.is_answered(half)};
  const Binding& binding = Binding::of(half);
  return {binding.has_sent && !binding.is_mapping,
          binding.is_mapping && (imports_.is_mapping() || IpcState::of(half).awaited == 0)};
}

// The receiver speaks first. If its call is over, the send's is waiting for the answer.
void Bindings::take_paired(const PeerTransferPtr& half) {
  if (Binding::of(*half).connection != gates_)
    return session_.abort(*half, make_failure(Errc::peer_lost,
                                              "the connection was lost while it was captured; "
                                              "capture both halves again"));
  if (half->side == Side::send || Binding::of(*half).partners_gate) return;
  half->is_in_call ? map_stage(half) : send_bind(*half, true);
}

void Bindings::map_stage(const PeerTransferPtr& half) {
  IpcState& state = IpcState::of(*half);
  Binding& binding = Binding::of(*half);
  const Place& place = half->partners_place;
  const bool on_host = place.kind == Place::Kind::host_stage;
  require_frame(on_host || place.kind == Place::Kind::segment, "a captured half without a stage");
  binding.is_mapping = true;
  if (!on_host && !state.device)
    state.device = imports_.need(half, Frame::Ask::device,
                                 Relays::id_of(place.device, half->side == Side::send));
  if (state.awaited > 0) return;
  if (!on_host && state.device->obstacle) return offer_host_stage(half);
  if (state.segments.empty())
    state.segments.push_back(imports_.need(half, Frame::Ask::segment, place.id));
  if (state.awaited > 0) return;

  const ImportPtr& segment = state.segments[0];
  if (!segment || segment->obstacle) {
    return session_.abort(
        *half, make_failure(Errc::unavailable,
                            "the stage of its partner could not be mapped; check `ulimit -n` and "
                            "limits.ipc_mappings, and capture both halves again"));
  }
  binding.partners_stage =
      part_of({segment->mapping->extent()}, place.offset, stage_bytes(*half)).range.begin;
  binding.is_mapping = false;
  binding.own->stage.reset();
  send_bind(*half, false);
  if (binding.partners_gate) activate(*half);
}

void Bindings::offer_host_stage(const PeerTransferPtr& half) {
  if (!std::exchange(needs_host_, true))
    log::warning(fmt::format("captured transfers with {} take a slower way: {}",
                             quote(session_.peer()),
                             RouteChoice::of(*IpcState::of(*half).device->obstacle).reason));
  const auto stage = std::make_shared<std::shared_ptr<std::byte>>();
  net::Done then = link_.guarded([this, half, stage](const Failure&) {
    if (half->session == nullptr) return;
    Binding::of(*half).is_mapping = false;
    place_in(*half, std::move(*stage), true) ? send_bind(*half, true)
                                             : session_.abort(*half, no_room_for(*half));
  });
  shared_.mapper().post([&shared = shared_, half, stage, then = std::move(then)] {
    *stage = shared.captured_stage(half->server->context(), stage_bytes(*half), true);
    then({});
  });
}

void Bindings::send_bind(PeerTransfer& half, bool offers_stage) {
  Binding& binding = Binding::of(half);
  binding.has_sent = true;
  lent_[{half.side == Side::send, half.serial}] = binding.own;
  if (offers_stage) session_.send_place(half.place, half.device_index);
  const kernels::Gate* const first = neighbour_->own_board->mapped.words().gates.data();
  session_.send_frame({.type = Frame::Type::bind,
                       .pushes = half.side == Side::send,
                       .staged = offers_stage,
                       .serial = half.serial,
                       .first = static_cast<std::uint64_t>(binding.own->gate.get() - first)});
}

void Bindings::take_bind(const Frame& frame) {
  const Key key{!frame.pushes, frame.serial};
  const Place place = session_.take_place();
  PeerTransfer* const half =
      key.first ? session_.sends.find(frame.serial) : session_.receives.find(frame.serial);
  if (half == nullptr) return send_unbound(key);
  require_frame(half->is_captured && half->is_paired && frame.first < Board::gate_count,
                "a `bind` for no captured pair");
  Binding& binding = Binding::of(*half);
  if (binding.connection != gates_) return send_unbound(key);  // `take_paired` is to end it.
  require_frame(!binding.is_active && !binding.is_mapping && (!frame.staged || binding.own->stage),
                "a `bind` out of turn");
  binding.partners_gate = frame.first;
  if (!binding.receipt) binding.receipt = receipt_for(key);
  if (frame.staged) {
    half->partners_place = place;
    return map_stage(half->shared_from_this());
  }
  if (!binding.has_sent) send_bind(*half, false);
  activate(*half);
}

void Bindings::activate(PeerTransfer& half) {
  IpcState& state = IpcState::of(half);
  Binding& binding = Binding::of(half);
  binding.is_active = true;
  state.opened.clear();
  const auto hold = std::make_shared<Hold>(
      Hold{std::move(binding.receipt), neighbour_->board, binding.peers_pin, binding.own->stage,
           state.segments.empty() ? nullptr : state.segments[0]});
  state.segments.clear();
  half.captured->bind(hold->own_stage ? address_of(hold->own_stage.get()) : binding.partners_stage,
                      address_of(&neighbour_->board->words().gates[*binding.partners_gate]), hold);
}

void Bindings::send_unbound(Key key) {
  session_.send_frame({.type = Frame::Type::unbound, .pushes = key.first, .serial = key.second});
}

// It may end under the peer's lock, and may outlive the connection by far.
std::shared_ptr<const void> Bindings::receipt_for(Key key) {
  const auto report = reports_.insert(reports_.end(), nullptr);
  *report = std::make_shared<net::Done>(link_.guarded([this, report, key](const Failure&) {
    send_unbound(key);
    reports_.erase(report);
  }));
  return shared_.with_late_end(
      std::shared_ptr<const void>(this, [weak = std::weak_ptr(*report)](const void*) {
        if (const auto tell = weak.lock()) (*tell)({});
      }));
}

void Bindings::take_unbound(const Frame& frame) { lent_.erase({!frame.pushes, frame.serial}); }

// No gate of this board is taken again, so only the stages must wait for the peer.
void Bindings::close() {
  reports_.clear();
  std::vector<Loans::LoanPtr> loans;
  for (const auto& [key, lent] : std::exchange(lent_, {})) {
    if (lent->stage) loans.push_back(std::make_shared<Loans::Loan>(Loans::Loan{lent->stage, 0}));
  }
  if (!loans.empty())
    shared_.loans.orphan(std::move(loans), neighbour_->own_board, *link_.context.network);
}

}  // namespace peerlane::transfer
