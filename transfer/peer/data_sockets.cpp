#include "transfer/peer/data_sockets.hpp"

#include <algorithm>

namespace peerlane::transfer {
namespace {

/// The shorter `peer_timeout` of the two ends.
constexpr unsigned max_idle_beats = 5;

}  // namespace

std::size_t DataSockets::count_in_use() const noexcept {
  return static_cast<std::size_t>(
      std::ranges::count(lines_, Line::Writing::in_use, &Line::writing));
}

void DataSockets::open() {
  idle_beats_ = 0;
  if (events_.dial && !std::exchange(has_dialled_, true)) events_.dial();
}

void DataSockets::add(net::SocketPtr socket, const net::Done& on_abandoned) {
  if (count_in_use() + joining_.size() >= max_count || lines_.size() >= 2 * max_count)
    return socket->close();
  const auto line = joining_.insert(joining_.end(), Line{std::move(socket)});
  const net::Done join = link_.guarded([this, line, on_abandoned](const Failure& failure) {
    if (failure) {
      line->socket->close();
      joining_.erase(line);
      return on_abandoned(failure);
    }
    require_frame(line->in.type == Frame::Type::heartbeat && line->in.length == 0,
                  "a data socket that does not begin with a heartbeat");
    lines_.splice(lines_.end(), joining_, line);
    idle_beats_ = 0;
    read_frame(line);
  });
  line->socket->write(line->out.frame.text(), {}, [line, join](const Failure& failure) {
    failure ? join(failure) : line->socket->read(line->in.bytes(), join);
  });
}

void DataSockets::send(const Frame& frame, std::shared_ptr<std::byte> memory,
                       std::function<void()> written) {
  idle_beats_ = 0;
  bulks_.push_back({frame, std::move(memory), std::move(written)});
}

void DataSockets::beat(bool is_heard) {
  owes_heartbeats_ = true;
  const auto is_busy = [](const Line& line) {
    return line.reading != Line::Reading::header || line.out.written;
  };
  if (!is_heard || !bulks_.empty() || !joining_.empty() || std::ranges::any_of(lines_, is_busy))
    idle_beats_ = 0;
  if (!events_.dial || count_in_use() == 0 || ++idle_beats_ <= max_idle_beats) return;
  has_dialled_ = false;
  for (Line& line : lines_) line.writing = std::max(line.writing, Line::Writing::retiring);
}

// A send may become ready long after its receiver has opened sockets for it.
void DataSockets::flush() {
  if (are_lacking()) {
    open();
    if (std::exchange(must_ask_, false)) link_.session.send_frame({.type = Frame::Type::reopen});
  }
  const bool beats = std::exchange(owes_heartbeats_, false);
  for (auto line = lines_.begin(); line != lines_.end(); ++line) {
    if (line->is_writing || line->writing == Line::Writing::ended) continue;
    if (line->writing == Line::Writing::retiring) {
      write(line, {{.type = Frame::Type::retire}});
    } else if (!bulks_.empty()) {
      write(line, std::move(bulks_.front()));
      bulks_.pop_front();
    } else if (beats) {
      write(line, {});
    }
  }
}

void DataSockets::write(LineAt line, Bulk bulk) {
  line->is_writing = true;
  const Bulk& out = line->out = std::move(bulk);
  line->socket->write(out.frame.text(),
                      {reinterpret_cast<const char*>(out.memory.get()), out.frame.length},
                      link_.guarded([this, line](const Failure& failure) {
                        if (failure) return link_.fail_soon(failure);
                        line->is_writing = false;
                        const Bulk done = std::exchange(line->out, {});
                        if (done.written) done.written();
                        if (done.frame.type != Frame::Type::retire) return;
                        line->writing = Line::Writing::ended;
                        drop_if_ended(line);
                      }));
}

void DataSockets::read(Line& line, std::span<char> bytes, std::function<void()> then) {
  line.socket->read(bytes, link_.guarded([this, then = std::move(then)](const Failure& failure) {
    failure ? link_.fail_soon(failure) : then();
  }));
}

void DataSockets::read_frame(LineAt line) {
  line->reading = Line::Reading::header;
  read(*line, line->in.bytes(), [this, line] {
    events_.on_frame();
    const Frame& frame = line->in;
    if (frame.type == Frame::Type::data) return read_body(line);
    const bool may_retire = !events_.dial || line->writing != Line::Writing::in_use;
    require_frame(frame.length == 0 && (frame.type == Frame::Type::heartbeat ||
                                        (frame.type == Frame::Type::retire && may_retire)),
                  "a frame of type {} on a data socket", static_cast<int>(frame.type));
    if (frame.type == Frame::Type::heartbeat) return read_frame(line);
    line->reading = Line::Reading::ended;
    line->writing = std::max(line->writing, Line::Writing::retiring);
    must_ask_ = !events_.dial;
    drop_if_ended(line);
  });
}

void DataSockets::read_body(LineAt line) {
  idle_beats_ = 0;
  line->reading = Line::Reading::paused;
  events_.on_data(
      line->in, [this, line](const std::shared_ptr<std::byte>& memory, std::function<void()> then) {
        line->reading = Line::Reading::body;
        read(*line, {reinterpret_cast<char*>(memory.get()), line->in.length},
             [this, line, memory, then = std::move(then)] {
               read_frame(line);
               then();
             });
      });
}

// Each end's `retire` is its last frame, so nothing is on its way any more.
void DataSockets::drop_if_ended(LineAt line) {
  if (line->reading != Line::Reading::ended || line->writing != Line::Writing::ended) return;
  line->socket->close();
  lines_.erase(line);
}

void DataSockets::close() {
  for (const Line& line : lines_) line.socket->close();
  for (const Line& line : joining_) line.socket->close();
  bulks_.clear();
}

void DataSockets::sample(std::vector<Liveness::Sample>& samples, bool is_quiet) const {
  for (const Line& line : lines_) {
    if (line.reading != Line::Reading::ended)
      samples.push_back(sample_of(*line.socket, line.reading == Line::Reading::paused, is_quiet));
  }
}

}  // namespace peerlane::transfer
