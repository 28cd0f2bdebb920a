#include "transfer/peers/greeting.hpp"

namespace peerlane::transfer {

void Greeting::begin(net::Network& network, net::SocketPtr socket, bool dialled,
                     const net::Credentials& credentials, Introduction own, Introduced done,
                     const Visitors* visitors) {
  const auto self = std::make_shared<Greeting>(std::move(socket), std::move(own));
  network.after(self->own_.peer_timeout, [weak = self->weak_from_this()] {
    if (const auto late = weak.lock()) late->expire();
  });
  net::authenticate(self->socket_, dialled, credentials,
                    [self, visitors, done = std::move(done)](const Failure& failure) {
                      if (failure) return done(failure, self);
                      visitors != nullptr ? self->sort(*visitors, done)
                                          : self->introduce(done, false);
                    });
}

void Greeting::sort(const Visitors& visitors, const Introduced& done) {
  socket_->read(heard_.bytes(),
                [self = shared_from_this(), &visitors, done](const Failure& failure) {
                  if (failure) return done(failure, self);
                  if (self->heard_.type == Frame::Type::introduce)
                    return self->introduce(done, true);
                  const Failure refusal = attempt([&] {
                    if (!self->decided_.exchange(true))
                      visitors(self->socket_->detach(), self->heard_.text(), self->remote().text());
                  });
                  done(refusal, refusal ? self : nullptr);
                });
}

void Greeting::introduce(const Introduced& done, bool has_heard) {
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
  write_frame({.type = Frame::Type::introduce,
               .serial = own_.token,
               .first = own_.chunk_bytes,
               .second = static_cast<std::uint64_t>(own_.peer_timeout.count())},
              own_.name, [self, has_heard, read_name](const Failure& failure) {
                failure || has_heard ? read_name(failure)
                                     : self->read_frame(Frame::Type::introduce, read_name);
              });
}

void Greeting::say(Frame frame, const Resumption& own, net::Done done) {
  write_frame(frame, {reinterpret_cast<const char*>(&own), sizeof own}, std::move(done));
}

void Greeting::hear(Frame::Type type, net::Done done) {
  read_frame(type, [self = shared_from_this(), done = std::move(done)](const Failure& failure) {
    if (failure) return done(failure);
    self->socket_->read({reinterpret_cast<char*>(&self->resumption_), sizeof(Resumption)},
                        [self, done](const Failure& ended) { done(ended); });
  });
}

void Greeting::write_frame(Frame frame, std::string_view body, net::Done done) {
  frame.length = static_cast<std::uint32_t>(body.size());
  said_.assign(frame.text()).append(body);
  socket_->write(said_, {},
                 [self = shared_from_this(), done = std::move(done)](const Failure& failure) {
                   done(failure);
                 });
}

void Greeting::read_frame(Frame::Type type, net::Done done) {
  socket_->read(heard_.bytes(),
                [self = shared_from_this(), type, done = std::move(done)](const Failure& failure) {
                  const Frame& frame = self->heard_;
                  done(failure ? failure : attempt([&] {
                    require_frame(frame.type == type && (frame.length == sizeof(Resumption) ||
                                                         type == Frame::Type::introduce),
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
