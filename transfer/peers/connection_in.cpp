// What a connection receives. Every length is checked before it is used.
#include "transfer/peers/connection.hpp"

namespace peerlane::transfer {

void Connection::read(Line& line, std::span<char> bytes, std::function<void()> then) {
  line.socket->read(bytes, guarded([this, &line, then = std::move(then)](const Failure& failure) {
                      if (failure) return &line == &control() ? raise(failure) : fail_soon(failure);
                      silent_for_ = {};
                      then();
                    }));
}

void Connection::read_frame(Line& line) {
  read(line, line.in.frame.bytes(), [this, &line] {
    if (const auto first = std::exchange(events_.on_first_frame, {})) first();
    line.in.frame.type == Frame::Type::data ? read_chunk(line) : read_body(line);
  });
}

void Connection::read_body(Line& line) {
  const Frame& frame = line.in.frame;
  require_frame(&line == &control(), "a frame of type {} on a lane", static_cast<int>(frame.type));
  const std::uint32_t most = frame.error != 0 || frame.type >= Frame::first_optional
                                 ? Frame::longest_text
                             : frame.type == Frame::Type::message ? Frame::longest_message
                                                                  : 0;
  require_frame(frame.length <= most, "a body of {} bytes where {} are allowed", frame.length,
                most);
  const auto handle = [this, &line] {
    session_->handle(line.in.frame, std::exchange(line.body, {}));
    read_frame(line);
  };
  line.body.resize(frame.length);
  frame.length == 0 ? handle() : read(line, line.body, handle);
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
  line.in.memory = take_memory(budget, bytes);
  read(line, {reinterpret_cast<char*>(line.in.memory.get()), bytes},
       [this, &line, &budget] { land(line, budget); });
}

void Connection::land(Line& line, Budget& budget) {
  const Chunk chunk = std::exchange(line.in, {});
  const std::uint64_t bytes = chunk.frame.length;
  read_frame(line);
  const ExchangePtr receive = session_->receive_of(chunk.frame.serial);
  if (!receive) return make_room(budget, bytes);

  const std::uint64_t size = receive->view.size();
  const std::uint64_t offset = chunk.frame.first;
  const std::uint64_t index = offset / terms_.chunk_bytes;
  if (receive->arrived.empty())
    receive->arrived.resize(size == 0 ? 1 : (size - 1) / terms_.chunk_bytes + 1);
  require_frame(offset % terms_.chunk_bytes == 0 && index < receive->arrived.size() &&
                    !receive->arrived[index] &&
                    bytes == std::min(terms_.chunk_bytes, size - offset),
                "{} bytes at {} of a transfer of {}", bytes, offset, size);
  receive->arrived[index] = true;
  copy(receive, chunk, [this, receive, bytes, &budget] {
    if (receive->session != nullptr && ++receive->chunks == receive->arrived.size())
      session_->landed(*receive);
    if (const Failure failure = attempt([&] { make_room(budget, bytes); })) fail(failure);
  });
}

void Connection::make_room(Budget& budget, std::uint64_t bytes) {
  budget.used -= bytes;
  for (Line& line : lines_) {
    if (line.waits_for_room) read_chunk(line);
  }
}

}  // namespace peerlane::transfer
