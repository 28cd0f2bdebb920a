#include "transfer/transports/tcp/transport.hpp"

#include <cstring>

#include "memory/host_copy.hpp"

namespace peerlane::transfer {
namespace {

static_assert(Frame::longest_small == device::max_small_bytes);

/// Small sends wait while so much is unwritten, and so hold up no other frame for long.
constexpr std::size_t max_unwritten_bytes = 256 << 10;

bool host_reaches(const PeerTransfer& half) {
  return half.reach.is_pinned || half.server->context().is_host() || half.view.size() == 0;
}

Frame data_frame(const PeerTransfer& half) {
  return {.type = Frame::Type::data,
          .length = static_cast<std::uint32_t>(half.view.size()),
          .serial = half.serial};
}

}  // namespace

bool TcpTransport::serve(const PeerTransferPtr& receive, std::optional<RouteReason>& reason) {
  Receives& receives = link_.session.receives;
  if (!chunks_->is_small(receive->view.size())) link_.open_data_sockets();
  receives.go(*receive,
              reason.value_or(receive->insisted ? RouteReason::asked_for_tcp : usual_reason()));
  if (const auto bytes = receives.take_eager(*receive)) land_small(receive, *bytes);
  return true;
}

// One that a peer's `get` has made has had no call to give it a stage.
void TcpTransport::send_eagerly(const PeerTransferPtr& send) {
  const std::uint64_t size = send->view.size();
  if (!chunks_->is_small(size) || send->stage.is_lent()) return;
  const bool lacks_stage = !host_reaches(*send) && !send->stage;
  std::shared_ptr<std::byte> memory = lacks_stage ? staging_.reuse(size) : nullptr;
  if ((lacks_stage && !memory) || !link_.session.sends.make_eager(*send, eager_window())) return;
  if (lacks_stage) {
    send->stage = {std::move(memory)};
    fill_stage(link_, send);
  }
  queue_small(*send);
}

// Its copy may wait for a driver that is busy, and must not hold the others up meanwhile.
void TcpTransport::queue_small(PeerTransfer& send) {
  const auto queue = [this, &send] { small_sends_.push_back(send.shared_from_this()); };
  const auto& filled = send.stage.progress;
  if (host_reaches(send) || (!filled.empty() && filled.front() != 0)) return queue();
  send.stage.on_piece = queue;
}

void TcpTransport::start(PeerTransferPtr send) {
  // The wire does not tell the two usual reasons apart.
  if (send->choice->reason == RouteChoice::of(RouteReason::behind_tcp).reason)
    send->choice->reason = RouteChoice::of(usual_reason()).reason;
  if (send->is_eager) return;
  const bool is_small = chunks_->is_small(send->view.size());
  if (is_small && (host_reaches(*send) || send->stage.is_pinned())) return queue_small(*send);
  if (!is_small) link_.open_data_sockets();
  chunks_->add(std::move(send), *this);
}

void TcpTransport::flush() {
  for (; !small_sends_.empty(); small_sends_.pop_front()) {
    PeerTransfer& send = *small_sends_.front();
    if (send.session == nullptr || (send.choice && send.choice->route != Route::tcp)) continue;
    if (link_.unwritten_bytes() >= max_unwritten_bytes) break;
    const bool is_staged = !host_reaches(send);
    ++send.chunks;
    link_.send_small(data_frame(send),
                     is_staged ? packed(send.view, address_of(send.stage.memory.get())) : send.view,
                     {});
  }
  chunks_->flush();
}

void TcpTransport::send(const Chunk& chunk, std::function<void()> written) {
  Frame frame = chunk.frame;
  frame.type = Frame::Type::data;
  chunk.is_small ? link_.send_small(frame, {chunk.extent()}, std::move(written))
                 : link_.send_bulk(frame, chunk.memory, std::move(written));
}

bool TcpTransport::handle(const Frame& frame, std::string_view body) {
  if (frame.type != Frame::Type::data) return false;
  require_frame(frame.first == 0 && chunks_->is_small(body.size()),
                "a chunk of {} bytes at {} on the control socket", body.size(), frame.first);
  if (const auto receive = link_.session.receives.take_small(frame.serial, body, eager_window()))
    land_small(receive, body);
  return true;
}

void TcpTransport::land_small(const PeerTransferPtr& receive, std::string_view bytes) {
  if (host_reaches(*receive)) {
    memory::copy_now(receive->view, packed(receive->view, address_of(bytes.data())));
    return link_.session.receives.landed(*receive);
  }
  const auto land = [this](const Chunk& chunk, std::string_view from) {
    std::memcpy(chunk.memory.get(), from.data(), from.size());
    chunks_->land(chunk, Route::tcp, &Receives::landed);
  };
  const Chunk chunk{data_frame(*receive), true};
  // A stage is room at once.
  if (receive->stage.is_pinned())
    return chunks_->expect(chunk, Route::tcp, [&](const Chunk& placed) { land(placed, bytes); });
  ++without_room_;
  chunks_->expect(chunk, Route::tcp, [this, land, kept = std::string(bytes)](const Chunk& placed) {
    --without_room_;
    land(placed, kept);
  });
}

bool TcpTransport::handle_bulk(const Frame& frame, const ReadBody& read) {
  chunks_->expect({frame}, Route::tcp, [this, read](const Chunk& chunk) {
    read(chunk.memory, [this, chunk] { chunks_->land(chunk, Route::tcp, &Receives::landed); });
  });
  return true;
}

void TcpTransport::close() {
  small_sends_.clear();
  chunks_->close();
}

}  // namespace peerlane::transfer
