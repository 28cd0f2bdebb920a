#include "client/link.hpp"

#include "base/thread.hpp"

namespace peerlane::client {
namespace {

/// Past this, a caller writes the outbox itself, and so goes no faster than the node.
constexpr std::size_t max_unsent = 256 << 10;
/// Enough for a long list of pending operations.
constexpr std::uint32_t longest_answer = 1 << 30;

void require_answer(bool holds, const char* what) {
  if (!holds) raise(Errc::peer_lost, "it broke the protocol with {}", what);
}

Failure failure_in(const Header& header, std::string_view text) {
  const auto code = static_cast<Errc>(header.error);
  return make_failure(header.error == 0 || code > Errc::shutting_down ? Errc::unavailable : code,
                      "{}", text);
}

/// The node names the call that it refuses, and so does the handle that throws this.
std::string_view without_call_name(std::string_view text) {
  const std::size_t end = text.find_first_not_of("abcdefghijklmnopqrstuvwxyz_");
  return end != std::string_view::npos && text.substr(end).starts_with(": ") ? text.substr(end + 2)
                                                                             : text;
}

}  // namespace

Link::Link(std::unique_ptr<net::Pipe> pipe, std::string url)
    : pipe_(std::move(pipe)), url_(std::move(url)) {
  writer_ = start_thread("pl-to-node", [this] { keep_writing(); });
  if (const Failure failure =
          attempt([&] { reader_ = start_thread("pl-from-node", [this] { keep_reading(); }); })) {
    stopping_ = true;
    bell_.ring();
    writer_.join();
    raise(failure);
  }
}

/// Under the mutex. Returns why it cannot be sent.
Failure Link::enter(Request& request, std::string_view body, bool confirmed,
                    std::uint64_t bulk_bytes) {
  request.serial = ++last_serial_;
  request.is_confirmed = confirmed;
  if (ended_) {
    request.failure = ended_;
    requests_.note_failure(request);
    return ended_;
  }
  outbox_
      .append(Header{.type = request.type,
                     .flags = confirmed ? Header::wants_taken : std::uint16_t{0},
                     .length = static_cast<std::uint32_t>(body.size()),
                     .serial = request.serial,
                     .first = bulk_bytes}
                  .text())
      .append(body);
  requests_.add(request);
  if (request.type == Type::close)
    ended_ = make_failure(Errc::shutting_down, "the runtime has been closed; make a new one");
  return {};
}

RequestPtr Link::post(RequestPtr request, std::string_view body, bool confirmed, Bulk bulk) {
  if (body.size() > frame_limit_)
    raise(Errc::resource_limit,
          "the request has {} bytes, and the node's limits.frame_bytes is {}; make it smaller",
          body.size(), frame_limit_);
  std::uint64_t bulk_bytes = 0;
  for (const std::span<const std::byte> part : bulk) bulk_bytes += part.size();
  const bool streams = bulk_bytes > max_unsent;
  std::unique_lock writing(write_mutex_, std::defer_lock);
  if (streams) writing.lock();

  std::unique_lock lock(mutex_);
  const bool was_empty = outbox_.empty();
  if (enter(*request, body, confirmed, bulk_bytes)) {
    (void)request->settle();
    return request;
  }
  if (streams) {
    writing_.swap(outbox_);
  } else {
    for (const std::span<const std::byte> part : bulk) outbox_.append(text_of(part));
  }
  const bool is_urgent = confirmed || outbox_.size() > max_unsent;
  lock.unlock();

  if (streams) {
    flush(bulk);
    writing.unlock();
  } else if (is_urgent) {
    const std::lock_guard own(write_mutex_);
    flush();
  } else if (was_empty) {
    bell_.ring();
  }
  if (!confirmed) return request;
  request->wait_started(never);
  if (request->settled() && request->was_refused) request->rethrow();
  return request;
}

RequestPtr Link::call(Type type, std::string_view body) {
  RequestPtr request(new Request);
  request->type = type;
  request = post(std::move(request), body, true);
  request->wait();
  request->rethrow();
  return request;
}

void Link::release(std::uint64_t handle) noexcept {
  attempt([&] {
    const std::lock_guard lock(mutex_);
    if (ended_) return;
    outbox_.append(Header{.type = Type::release, .length = 8, .serial = ++last_serial_}.text());
    Encoder{outbox_}(handle);
  });
  bell_.ring();
}

std::uint64_t Link::on_peer(std::function<void(const PeerInfo&)> callback) {
  std::unique_lock lock(mutex_);
  const std::uint64_t subscription = ++last_subscription_;
  subscribers_[subscription] =
      std::make_shared<std::function<void(const PeerInfo&)>>(std::move(callback));
  lock.unlock();
  if (const Failure refusal = attempt([&] { call(Type::on_peer, encoded(subscription)); })) {
    unsubscribe(subscription);
    raise(refusal);
  }
  return subscription;
}

void Link::unsubscribe(std::uint64_t subscription) {
  std::unique_lock lock(mutex_);
  const auto gone = subscribers_.extract(subscription);
  lock.unlock();
  if (gone) attempt([&] { call(Type::unsubscribe, encoded(subscription)); });
}

void Link::take_peer_change(std::uint64_t subscription, std::string_view body) {
  const std::lock_guard lock(mutex_);
  const auto found = subscribers_.find(subscription);
  if (found == subscribers_.end()) return;
  callbacks_.post([weak = std::weak_ptr(found->second), peer = Decoder(body).next<PeerInfo>()] {
    if (const auto callback = weak.lock()) (*callback)(peer);
  });
}

/// Under the write mutex. With `bulk`, `writing_` has been filled. It is the reader that tells of
/// a loss, since the node's last words may say why.
void Link::flush(Bulk bulk) {
  if (bulk.empty()) {
    const std::lock_guard lock(mutex_);
    writing_.swap(outbox_);
  }
  if (attempt([&] {
        pipe_->write(writing_);
        for (const std::span<const std::byte> part : bulk) pipe_->write(text_of(part));
      }))
    pipe_->shut(true);
  writing_.clear();
  if (writing_.capacity() > 4 * max_unsent) writing_.shrink_to_fit();
}

void Link::keep_writing() {
  while (!stopping_) {
    bell_.await(never);
    const std::lock_guard lock(write_mutex_);
    flush();
  }
}

void Link::keep_reading() {
  Failure cause = attempt([&] {
    while (true) take_frame(Header::of(pipe_->next(sizeof(Header))));
  });
  pipe_->shut();
  if (cause->code() == Errc::peer_lost)
    cause = make_failure(Errc::peer_lost, "the node at {} was lost: {}; connect again", quote(url_),
                         cause->what());
  const std::lock_guard lock(mutex_);
  if (!ended_) ended_ = cause;
  for (const RequestPtr& request : answered_ = requests_.take_all()) {
    request->failure = cause;
    requests_.note_failure(*request);
    settle(*request);
  }
}

void Link::take_frame(const Header& header) {
  if (header.type == Type::data) return take_data(header);
  require_answer(header.length <= longest_answer, "an answer that is too long");
  const std::string_view body = pipe_->next(header.length);
  switch (header.type) {
    case Type::goodbye: raise(failure_in(header, body));
    case Type::refused:
      return take_answers(header.serial, 1, failure_in(header, without_call_name(body)), {}, true);
    case Type::answer:
      return take_answers(header.serial, header.first + 1,
                          header.error != 0 ? failure_in(header, body) : nullptr, body, false);
    case Type::peer_change: return take_peer_change(header.first, body);
    case Type::taken: {
      const std::lock_guard lock(mutex_);
      if (Request* const request = requests_.find(header.serial);
          request != nullptr && request->start())
        request->notify(callbacks_);
      return;
    }
    default: return;
  }
}

void Link::take_data(const Header& header) {
  std::unique_lock lock(mutex_);
  Request* const request = requests_.find(header.serial);
  lock.unlock();
  require_answer(request != nullptr, "data for no read");
  if (request->type == Type::receive_message && !request->landing)
    request->landing = make_landing(std::array<std::uint64_t, 1>{header.length});
  Request::Landing* const landing = request->landing.get();
  require_answer(landing != nullptr && header.first < landing->parts.size() &&
                     header.second <= landing->parts[header.first].size() &&
                     header.length <= landing->parts[header.first].size() - header.second,
                 "data outside its read");
  pipe_->read(landing->parts[header.first].subspan(header.second, header.length));
  landing->missing -= header.length;
}

// Each is settled under the mutex, or `sync` could miss one that has left the table.
void Link::take_answers(std::uint64_t serial, std::uint64_t count, const Failure& failure,
                        std::string_view body, bool refused) {
  std::unique_lock lock(mutex_);
  require_answer(serial <= last_serial_ && count <= last_serial_ - serial + 1,
                 "an answer to nothing");
  for (; count > 0; --count) {
    const Request* const open = requests_.find(serial++);
    if (open == nullptr) continue;
    // It has marked no bytes, and later requests that read them are on their way.
    if (refused && !open->is_confirmed)
      raise(Errc::peer_lost, "it refused an operation that had passed its checks: {}",
            failure->what());
    require_answer(failure || (open->landing ? open->landing->missing == 0
                                             : open->type != Type::receive_message),
                   "a read that lacks bytes");
    Request& request = *answered_.emplace_back(requests_.take(open->serial));
    request.failure = failure;
    request.was_refused = refused;
    if (failure && failure->code() == Errc::device_lost) has_seen_a_loss_ = true;
    failure ? requests_.note_failure(request) : void(request.answer = body);
    settle(request);
  }
  lock.unlock();
  answered_.clear();
}

void Link::settle(Request& request) {
  if (request.settle()) request.notify(callbacks_);
}

void Link::sync(std::size_t device) {
  std::unique_lock lock(mutex_);
  const std::uint64_t serial = last_serial_;
  while (const RequestPtr request = requests_.unanswered(device, serial)) {
    lock.unlock();
    request->wait();
    lock.lock();
  }
  if (const RequestPtr unseen = requests_.take_failures(device, serial)) unseen->rethrow();
  if (ended_ && ended_->code() != Errc::shutting_down) raise(ended_);
}

bool Link::is_open() {
  const std::lock_guard lock(mutex_);
  return !ended_;
}

void Link::close() {
  std::call_once(closed_, [&] {
    attempt([&] { call(Type::close); });
    pipe_->shut();
    stopping_ = true;
    bell_.ring();
    writer_.join();
    reader_.join();
    answered_.clear();
    std::unique_lock lock(mutex_);
    const auto dropped = std::exchange(subscribers_, {});
    lock.unlock();
  });
  callbacks_.stop();
}

}  // namespace peerlane::client
