#include "transfer/peers/greeting.hpp"

namespace peerlane::transfer {

void Greeting::begin(net::Network& network, net::SocketPtr socket, bool dialled,
                     const net::Credentials& credentials, Introduction own, Introduced done) {
  const auto self = std::make_shared<Greeting>(std::move(socket), std::move(own));
  network.after(self->own_.peer_timeout, [weak = self->weak_from_this()] {
    if (const auto late = weak.lock()) late->expire();
  });
  net::authenticate(self->socket_, dialled, credentials,
                    [self, done = std::move(done)](const Failure& failure) {
                      failure ? done(failure, self) : self->introduce(done);
                    });
}

void Greeting::introduce(const Introduced& done) {
  const auto self = shared_from_this();
  const auto read_name = [self, done](const Failure& failure) {
    const Frame& frame = self->heard_;
    const Failure refusal = failure ? failure : attempt([&] {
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
  say({.type = Frame::Type::introduce,
       .serial = own_.token,
       .first = own_.chunk_bytes,
       .second = static_cast<std::uint64_t>(own_.peer_timeout.count())},
      own_.name, [self, done, read_name](const Failure& failure) {
        failure ? done(failure, self) : self->hear(Frame::Type::introduce, read_name);
      });
}

void Greeting::say(Frame frame, std::string_view body, net::Done done) {
  frame.length = static_cast<std::uint32_t>(body.size());
  said_.assign(frame.text()).append(body);
  socket_->write(said_, {},
                 [self = shared_from_this(), done = std::move(done)](const Failure& failure) {
                   done(failure);
                 });
}

void Greeting::hear(Frame::Type type, net::Done done) {
  socket_->read(heard_.bytes(), [self = shared_from_this(), type,
                                 done = std::move(done)](const Failure& failure) {
    const Frame& frame = self->heard_;
    done(failure ? failure : attempt([&] {
      require_frame(frame.type == type && (frame.length == 0 || type == Frame::Type::introduce),
                    "a frame of type {} in place of {}", static_cast<int>(frame.type),
                    static_cast<int>(type));
    }));
  });
}

net::SocketPtr Greeting::take() {
  decided_ = true;
  return socket_;
}

void Greeting::expire() {
  if (!decided_.exchange(true)) socket_->close();
}

}  // namespace peerlane::transfer
