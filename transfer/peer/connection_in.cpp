// What a connection receives. Every length is checked before it is used.
#include "transfer/peer/connection.hpp"
#include "transfer/transports/chunks.hpp"

namespace peerlane::transfer {

void Connection::read(Line& line, std::span<char> bytes, std::function<void()> then) {
  line.socket->read(bytes, guarded([this, &line, then = std::move(then)](const Failure& failure) {
                      if (failure && &line != &control()) return fail_soon(failure);
                      // Its last frames tell how its halves have ended.
                      if (failure && ipc_) ipc_->read();
                      if (failure) raise(failure);
                      then();
                    }));
}

void Connection::read_frame(Line& line) {
  read(line, line.in.frame.bytes(), [this, &line] {
    if (const auto first = std::exchange(events_.on_first_frame, {})) first();
    end_silence();
    line.in.frame.type == Frame::Type::data ? read_chunk(line) : read_body(line);
  });
}

void Connection::read_body(Line& line) {
  const Frame& frame = line.in.frame;
  require_frame(&line == &control() || frame.type == Frame::Type::heartbeat,
                "a frame of type {} on a data socket", static_cast<int>(frame.type));
  require_frame(
      !ipc_ || frame.type == Frame::Type::heartbeat || frame.type >= Frame::first_optional,
      "a frame of type {} outside shared memory", static_cast<int>(frame.type));
  require_frame(frame.type != Frame::Type::give, "a gift on a socket");
  frame.check_length();
  const auto finish = [this, &line] {
    handle(line.in.frame, std::exchange(line.body, {}));
    read_frame(line);
  };
  line.body.resize(frame.length);
  frame.length == 0 ? finish() : read(line, line.body, finish);
}

void Connection::handle(const Frame& frame, std::string_view body) {
  end_silence();
  if (ucx_ && frame.type == Frame::Type::ucx_address) return ucx_->take_address(frame, body);
  if (!ucx_ || frame.type != Frame::Type::ucx_data) return session_->handle(frame, body);
  const bool small = frame.kind == 0;
  auto& waiting = announced_[small ? 0 : 1];
  require_frame(ucx_->is_connected() && waiting.size() < std::size_t{1} << 24 &&
                    (small ? is_small(frame.second) : frame.second <= terms_.chunk_bytes),
                "a chunk of {} bytes on UCX", frame.second);
  waiting.emplace_back(++ucx_announced_, frame).second.length =
      static_cast<std::uint32_t>(frame.second);
  fetch_announced();
}

// Even that of a receive that is over is fetched, or its sender would keep it for good.
void Connection::fetch_announced() {
  for (auto& waiting : announced_) {
    Budget& budget = &waiting == announced_.data() ? small_in_ : large_in_;
    for (; !waiting.empty() && budget.allows(waiting.front().second.length); waiting.pop_front()) {
      Chunk chunk{waiting.front().second};
      const PeerTransferPtr receive = session_->receives.receive_of(chunk.frame.serial, Route::ucx);
      chunk.on_device = receive && chunk.frame.length > 0 && ucx_->stages_on_device(*receive);
      take_memory(chunk, budget);
      ucx_->receive(waiting.front().first, {chunk.memory, chunk.frame.length},
                    guarded([this, chunk, &budget](const Failure& failure) {
                      failure ? fail_by_ucx(failure) : land(chunk, budget, Route::ucx);
                    }));
    }
  }
}

// Room comes from copies to a device, which wait for no peer; so reading may pause for it.
void Connection::read_chunk(Line& line) {
  const std::uint64_t bytes = line.in.frame.length;
  const bool small = &line == &control();
  require_frame(small ? is_small(bytes) : bytes <= terms_.chunk_bytes, "a chunk of {} bytes",
                bytes);
  Budget& budget = small ? small_in_ : large_in_;
  line.waits_for_room = !budget.allows(bytes);
  if (line.waits_for_room) return;
  take_memory(line.in, budget);
  read(line, {reinterpret_cast<char*>(line.in.memory.get()), bytes}, [this, &line, &budget] {
    const Chunk chunk = std::exchange(line.in, {});
    read_frame(line);
    land(chunk, budget, Route::tcp);
  });
}

void Connection::land(const Chunk& chunk, Budget& budget, Route route) {
  const std::uint64_t bytes = chunk.frame.length;
  const PeerTransferPtr receive = session_->receives.receive_of(chunk.frame.serial, route);
  if (!receive) return make_room(budget, bytes);
  note_arrival(*receive, chunk.frame.first, bytes, terms_.chunk_bytes);
  copy(receive, chunk, [this, receive, bytes, &budget, route] {
    // UCX may have read the sender's staging memory, which that takes back when it gives up.
    if (completes(*receive))
      route == Route::ucx ? session_->receives.pulled(*receive)
                          : session_->receives.landed(*receive);
    make_room(budget, bytes);
  });
}

void Connection::make_room(Budget& budget, std::uint64_t bytes) {
  budget.used -= bytes;
  for (Line& line : lines_) {
    if (line.waits_for_room) read_chunk(line);
  }
  fetch_announced();
}

}  // namespace peerlane::transfer
