#include "transfer/transports/ipc/link.hpp"

namespace peerlane::transfer {
namespace {

/// A long frame does not keep its memory for good.
void release_if_large(std::string& bytes) {
  if (bytes.empty() && bytes.capacity() > Frame::longest_message) bytes.shrink_to_fit();
}

}  // namespace

IpcLink::IpcLink(Hub& hub, Carrier& carrier, Session& session,
                 std::unique_ptr<net::Channel> channel, Handle handle)
    : poller_(hub.ipc->poller),
      session_(session),
      channel_(std::move(channel)),
      handle_(std::move(handle)),
      exporter_(hub, carrier, session, channel_->socket()),
      puller_(hub, carrier, session, channel_->socket()) {}

void IpcLink::read() {
  channel_->read(in_);
  std::string_view rest = in_;
  for (Frame frame; rest.size() >= sizeof frame; rest.remove_prefix(sizeof frame + frame.length)) {
    rest.copy(frame.bytes().data(), sizeof frame);
    frame.check_length();
    if (rest.size() - sizeof frame < frame.length) break;
    dispatch(frame, rest.substr(sizeof frame, frame.length));
  }
  in_.erase(0, in_.size() - rest.size());
  release_if_large(in_);
}

void IpcLink::dispatch(const Frame& frame, std::string_view body) {
  switch (frame.type) {
    case Frame::Type::ask: return exporter_.take_ask(frame, body);
    case Frame::Type::drained: return exporter_.take_drained(frame, body);
    case Frame::Type::give: puller_.imports().take_reply(frame, body); return poller_.wake();
    case Frame::Type::release: return puller_.imports().take_release(frame);
    case Frame::Type::relayed: return puller_.take_relayed(frame, body);
    default: return handle_(frame, body);
  }
}

void IpcLink::write() {
  while (true) {
    if (!is_flushed()) written_ += channel_->write(std::string_view(out_).substr(written_));
    if (!is_flushed()) return;
    out_.clear();
    written_ = 0;
    release_if_large(out_);
    if (session_.outbox.empty()) return;
    out_.swap(session_.outbox);
  }
}

void IpcLink::close() {
  exporter_.close();
  puller_.imports().close();
}

}  // namespace peerlane::transfer
