#include "transfer/peer/pending_connection.hpp"

namespace peerlane::transfer {

void PendingConnection::begin(net::Network& network, net::SocketPtr socket, bool dialled,
                              const net::Credentials& credentials, Introduction own,
                              Introduced done, const Handlers* handlers) {
  const auto self = std::make_shared<PendingConnection>(std::move(socket), std::move(own));
  network.after(self->own_.peer_timeout, [weak = self->weak_from_this()] {
    if (const auto late = weak.lock()) late->expire();
  });
  net::authenticate(self->socket_, dialled, credentials,
                    [self, handlers, done = std::move(done)](const Failure& failure) {
                      if (failure) return done(failure, self);
                      handlers != nullptr ? self->sort(*handlers, done)
                                          : self->introduce(done, false);
                    });
}

void PendingConnection::sort(const Handlers& handlers, const Introduced& done) {
  socket_->read(received_.bytes(), [self = shared_from_this(), &handlers,
                                    done](const Failure& failure) {
    if (failure) return done(failure, self);
    const Frame& frame = self->received_;
    if (!handlers.clients && frame.type == Frame::Type::hello && (frame.kind & 1) != 0)
      return self->answer_status(handlers, done);
    // A client that has taken this runtime for a node learns better from the introduction.
    if (!handlers.clients || frame.type == Frame::Type::introduce)
      return self->introduce(done, true);
    const Failure refusal = attempt([&] {
      if (!self->decided_.exchange(true))
        handlers.clients(self->socket_->detach(), self->received_.text(), self->remote().text());
    });
    done(refusal, refusal ? self : nullptr);
  });
}

void PendingConnection::answer_status(const Handlers& handlers, const Introduced& done) {
  std::string status;
  if (const Failure failure = attempt([&] { status = handlers.status(); }))
    return done(failure, shared_from_this());
  write_frame({.type = Frame::Type::status}, status, [done](const Failure&) { done({}, nullptr); });
}

void PendingConnection::introduce(const Introduced& done, bool has_received) {
  const auto self = shared_from_this();
  const auto read_name = [self, done](const Failure& failure) {
    const Frame& frame = self->received_;
    const Failure refusal = failure ? failure : attempt([&] {
      require_frame(frame.type == Frame::Type::introduce, "a first frame of type {}",
                    static_cast<int>(frame.type));
      require_frame(frame.length > 0 && frame.length <= Frame::longest_name &&
                        frame.first >= 1 << 10 && frame.second >= 10 && frame.second >> 32 == 0,
                    "a name of {} bytes, chunks of {} and a timeout of {} ms", frame.length,
                    frame.first, frame.second);
    });
    if (refusal) return done(refusal, self);
    self->other_ = {std::string(frame.length, '\0'), frame.first,
                    std::chrono::milliseconds(frame.second), frame.serial};
    self->socket_->read(self->other_.name,
                        [self, done](const Failure& ended) { done(ended, self); });
  };
  write_frame({.type = Frame::Type::introduce,
               .serial = own_.token,
               .first = own_.chunk_bytes,
               .second = static_cast<std::uint64_t>(own_.peer_timeout.count())},
              own_.name, [self, has_received, read_name](const Failure& failure) {
                failure || has_received ? read_name(failure)
                                        : self->read_frame(Frame::Type::introduce, read_name);
              });
}

void PendingConnection::send_frame(Frame frame, const Resumption& own, net::Done done) {
  write_frame(frame, {reinterpret_cast<const char*>(&own), sizeof own}, std::move(done));
}

void PendingConnection::receive_frame(Frame::Type type, net::Done done) {
  read_frame(type, [self = shared_from_this(), done = std::move(done)](const Failure& failure) {
    if (failure) return done(failure);
    self->socket_->read({reinterpret_cast<char*>(&self->resumption_), sizeof(Resumption)},
                        [self, done](const Failure& ended) { done(ended); });
  });
}

void PendingConnection::write_frame(Frame frame, std::string_view body, net::Done done) {
  frame.length = static_cast<std::uint32_t>(body.size());
  sent_.assign(frame.text()).append(body);
  socket_->write(sent_, {},
                 [self = shared_from_this(), done = std::move(done)](const Failure& failure) {
                   done(failure);
                 });
}

void PendingConnection::read_frame(Frame::Type type, net::Done done) {
  socket_->read(received_.bytes(),
                [self = shared_from_this(), type, done = std::move(done)](const Failure& failure) {
                  const Frame& frame = self->received_;
                  done(failure ? failure : attempt([&] {
                    require_frame(frame.type == type && (frame.length == sizeof(Resumption) ||
                                                         type == Frame::Type::introduce),
                                  "a frame of type {} in place of {}", static_cast<int>(frame.type),
                                  static_cast<int>(type));
                  }));
                });
}

net::SocketPtr PendingConnection::take() {
  decided_ = true;
  return socket_;
}

void PendingConnection::expire() {
  if (!decided_.exchange(true)) socket_->close();
}

}  // namespace peerlane::transfer
