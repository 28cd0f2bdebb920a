#include "node/response_writer.hpp"

#include "client/request.hpp"

namespace peerlane::node {
namespace {

using client::Header;
using client::Type;

constexpr std::uint64_t piece_bytes = std::uint64_t{2} << 20;
/// What the fetches of one client may hold. The least one counts as this, which bounds their
/// number.
constexpr std::uint64_t window_bytes = 4 * piece_bytes;
constexpr std::uint64_t min_piece = 64 << 10;
constexpr std::uint64_t max_backlog = std::uint64_t{16} << 20;

}  // namespace

ResponseWriter::ResponseWriter(NodeState& node, net::Pipe& pipe, Halves& halves,
                               std::chrono::nanoseconds beat)
    : Tenant(node.config.limits.client_pending_operations, node.config.limits.client_write_bytes),
      node_(node),
      pipe_(pipe),
      halves_(halves),
      beat_(beat),
      thread_(start_thread("pl-answers", [this] { run(); })) {
  member_tag = static_cast<std::uint64_t>(Result::answered);
}

ResponseWriter::~ResponseWriter() {
  if (thread_.joinable()) join();
}

void ResponseWriter::settled(detail::Completion& operation, std::uint64_t its_tag) {
  const bool is_plain = !operation.failure && ((its_tag & 7) == 0 || its_tag == member_tag);
  if (!is_plain) operation.retain();
  if (!operation.failure && static_cast<Result>(its_tag & 7) == Result::message)
    backlog_ += operation.bytes().front().size();
  post_->settled.push({its_tag, is_plain ? nullptr : &operation});
}

void ResponseWriter::keep_pace() {
  backlog_.fetch_add(sizeof(Header) * 2, std::memory_order_relaxed);
  while (backlog_.load(std::memory_order_relaxed) > max_backlog) {
    post_->bell.ring();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void ResponseWriter::send_frame(Header header, std::string body) {
  backlog_ += body.size();
  post_->tasks.push([this, header, body = std::move(body)] { append(header, body); });
}

std::function<void(const PeerInfo&)> ResponseWriter::peer_changes(std::uint64_t subscription) {
  return [this, post = post_, subscription](const PeerInfo& peer) {
    post->tasks.push([this, subscription, peer] {
      append({.type = Type::peer_change, .first = subscription}, client::encoded(peer));
    });
  };
}

void ResponseWriter::send_failure(Header header, const Failure& cause) {
  backlog_ += std::strlen(cause->what());
  post_->tasks.push([this, header, cause] { append_failure(header, cause); });
}

void ResponseWriter::await_answers() {
  const auto promise = std::make_shared<std::promise<void>>();
  const std::future<void> answered = promise->get_future();
  post_->tasks.push([this, promise] { all_answered_ = std::move(*promise); });
  answered.wait();
}

void ResponseWriter::end_with(Header header, const Failure& cause) {
  post_->tasks.push([this, header, cause] {
    if (!last_word_)
      last_word_ = [this, header, cause] {
        cause ? append_failure(header, cause) : append(header, {});
      };
  });
}

void ResponseWriter::give_up() {
  post_->tasks.push([this] { has_given_up_ = true; });
}

void ResponseWriter::join() {
  post_->tasks.push([this] { is_joined_ = true; });
  thread_.join();
  node_.hosting->dismiss(*this);
}

void ResponseWriter::run() {
  std::vector<Settled> notes;
  std::vector<std::function<void()>> tasks;
  for (bool is_over = false; !is_over; post_->bell.await(is_over   ? Time{}
                                                         : broken_ ? never
                                                                   : next_beat_)) {
    backlog_ = 0;
    // In this order, a refusal is said before the answer of any later request.
    post_->settled.take(notes);
    post_->tasks.take(tasks);
    for (const auto& task : tasks) task();
    tasks.clear();
    for (const Settled& note : notes) answer(note);
    handled_ += notes.size();
    fetch_more();
    if (all_answered_ && unanswered() == 0) std::exchange(all_answered_, {})->set_value();
    if (Clock::now() >= next_beat_) {
      // Heartbeats alone must not fill the socket of a client that is paused.
      if (!pipe_.is_congested()) append({}, {});
      next_beat_ = Clock::now() + beat_;
    }
    const bool is_due = last_word_ && (has_given_up_ || unanswered() == 0) && !broken_;
    if (is_due) last_word_();
    flush();
    if (is_due) {
      broken_ = make_failure(Errc::shutting_down, "its client has been sent away");
      pipe_.shut();
    }
    is_over = is_joined_ && unanswered() == 0;
  }
}

void ResponseWriter::answer(const Settled& note) {
  const std::uint64_t serial = note.tag >> 3;
  if (note.operation == nullptr) return note.tag != member_tag ? append_success(serial) : void();
  detail::Completion& operation = *note.operation;
  const detail::Ticket reference(node_.hosting, &operation);
  operation.mark_seen();
  const auto result = static_cast<Result>(note.tag & 7);
  if (result == Result::answered) return;
  if (result != Result::nothing && result != Result::time) halves_.remove(serial);

  const Header header{.type = Type::answer, .serial = serial};
  if (operation.failure) return append_failure(header, operation.failure);
  if (result == Result::time) return append(header, client::encoded(operation.device_time()));
  if (result == Result::nothing_of_half) return append_success(serial);
  if (result == Result::message) {
    const Message message = operation.message();
    append({.type = Type::data, .serial = serial}, client::text_of(message));
    return append(header, client::encoded(message.peer, message.incarnation));
  }
  if (result == Result::exposure) {
    const std::shared_ptr<const detail::Exposed> exposed = operation.exposed();
    return append(header, client::encoded_exposure(*exposed, &exposed->manifest));
  }
  const Report report = operation.report();
  if (result == Result::counted_report) node_.metrics.count(report);
  append(header, client::encoded(report));
}

std::function<void(runtime::StreamingRead&)> ResponseWriter::stream_as(std::uint64_t serial) {
  return [this, serial](runtime::StreamingRead& source) {
    ++open_streams_;
    post_->tasks.push([this, serial, &source] {
      streams_.push_back(std::make_shared<Stream>(Stream{&source, serial, source.part_sizes()}));
    });
  };
}

void ResponseWriter::let_go(Stream& stream, std::atomic<std::size_t>& open_streams) {
  if (--stream.holders > 0) return;
  stream.source->finish(stream.failure);
  --open_streams;
}

void ResponseWriter::fetch_more() {
  while (!streams_.empty() && fetching_bytes_ < window_bytes) {
    const StreamPtr stream = std::move(streams_.front());
    streams_.pop_front();
    const std::vector<std::uint64_t>& sizes = stream->sizes;
    for (; stream->part < sizes.size() && stream->offset == sizes[stream->part]; ++stream->part)
      stream->offset = 0;
    if (broken_ && !stream->failure) stream->failure = broken_;
    if (stream->failure || stream->part == sizes.size()) {
      let_go(*stream, open_streams_);
      continue;
    }
    const std::uint64_t bytes = std::min(piece_bytes, sizes[stream->part] - stream->offset);
    const Header header{.type = Type::data,
                        .length = static_cast<std::uint32_t>(bytes),
                        .serial = stream->serial,
                        .first = stream->part,
                        .second = std::exchange(stream->offset, stream->offset + bytes)};
    fetching_bytes_ += std::max(bytes, min_piece);
    ++stream->holders;
    streams_.push_back(stream);
    stream->source->fetch(
        header.first, header.second, bytes,
        [this, post = post_, stream, header](Bytes piece, const Failure& failure) {
          post->tasks.push([this, stream, header, piece = std::move(piece), failure] {
            deliver(*stream, header, piece, failure);
          });
        });
  }
}

// The read lets go of its bytes before they are written, and its answer can only follow them.
void ResponseWriter::deliver(Stream& stream, Header header, const Bytes& bytes,
                             const Failure& failure) {
  fetching_bytes_ -= std::max<std::uint64_t>(header.length, min_piece);
  if (!stream.failure) stream.failure = failure;
  let_go(stream, open_streams_);
  fetch_more();
  if (!failure) append(header, client::text_of(bytes));
}

void ResponseWriter::append(Header header, std::string_view body) {
  if (run_) out_.append(std::exchange(run_, {})->text());
  header.length = static_cast<std::uint32_t>(body.size());
  out_.append(header.text());
  if (body.size() < min_piece) out_.append(body);
  if (body.size() >= min_piece || out_.size() >= piece_bytes) flush();
  if (body.size() >= min_piece) write(body);
}

void ResponseWriter::append_failure(Header header, const Failure& cause) {
  if (header.type != Type::goodbye) node_.metrics.count(cause->code());
  header.error = static_cast<std::uint8_t>(cause->code());
  append(header, cause->what());
}

void ResponseWriter::append_success(std::uint64_t serial) {
  if (run_ && serial == run_->serial + run_->first + 1) return void(++run_->first);
  if (run_) out_.append(run_->text());
  run_ = {.type = Type::answer, .serial = serial};
}

void ResponseWriter::write(std::string_view bytes) {
  if (broken_ || bytes.empty()) return;
  next_beat_ = Clock::now() + beat_;
  broken_ = attempt([&] { pipe_.write(bytes); });
  if (broken_) pipe_.shut();
}

void ResponseWriter::flush() {
  if (run_) out_.append(std::exchange(run_, {})->text());
  write(out_);
  out_.clear();
}

}  // namespace peerlane::node
