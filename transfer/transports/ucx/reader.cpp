#include "transfer/transports/ucx/reader.hpp"

namespace peerlane::transfer {

UcxReader::Source UcxReader::decode(const Frame& frame, std::string_view body) {
  require_frame(frame.second <= link_.terms.chunk_bytes &&
                    waiting_.size() + issued_.size() < std::size_t{1} << 24,
                "a chunk of {} bytes on UCX", frame.second);
  Source source{++last_number_};
  for (std::uint64_t left = frame.second; left > 0; left -= source.runs.back().size()) {
    Extent& run = source.runs.emplace_back();
    body.remove_prefix(body.copy(reinterpret_cast<char*>(&run), sizeof run));
    require_frame(run.begin < run.end && run.size() <= left && !body.empty(),
                  "a chunk whose runs do not add up");
  }
  source.key = body;
  return source;
}

net::Fabric::Read UcxReader::plan(const Source& source, const Selection& to,
                                  net::RdmaRegionPtr into) {
  net::Fabric::Read read{std::move(into), source.key, {}};
  std::uint64_t offset = 0;
  for (const Extent run : source.runs) {
    Address from = run.begin;
    to.part(offset, run.size()).for_each_run([&](Extent piece) {
      read.pieces.push_back({piece.begin, from, piece.size()});
      from += piece.size();
    });
    offset += run.size();
  }
  return read;
}

void UcxReader::take_chunk(const Frame& frame, std::string_view body) {
  Source source = decode(frame, body);
  const PeerTransferPtr receive = link_.session.receives.receive_of(frame.serial, Route::ucx);
  if (!receive)
    return link_.session.send_frame({.type = Frame::Type::ucx_fetched, .serial = source.number});
  if (placed_.lock() != receive) {
    placed_ = receive;
    place_ = RdmaPlace::of(*receive);
  }
  if (place_) return fetch_in_place(receive, *place_, frame, source);
  Chunk announced{frame, frame.kind == 0};
  announced.frame.length = static_cast<std::uint32_t>(frame.second);
  chunks_.expect(std::move(announced), Route::ucx,
                 [this, receive, source = std::move(source)](const Chunk& chunk) {
                   fetch_staged(receive, chunk, source);
                 });
}

void UcxReader::fetch_in_place(const PeerTransferPtr& receive, const RdmaPlace& place,
                               const Frame& frame, const Source& source) {
  const std::uint64_t due = note_arrival(*receive, frame.first, link_.terms.chunk_bytes);
  require_frame(frame.second == due, "a chunk of {} bytes in place of {}", frame.second, due);
  waiting_.push_back(
      {source.number, receive, plan(source, place.bytes.part(frame.first, due), receive->region),
       place.is_view ? nullptr : receive->stage.memory, [this, receive, is_view = place.is_view] {
         if (completes(*receive)) complete(receive, is_view);
       }});
}

void UcxReader::fetch_staged(const PeerTransferPtr& receive, const Chunk& chunk,
                             const Source& source) {
  shared_.regions().with_staging(
      link_, chunk.extent(),
      [this, receive, chunk, source](const Failure& failure, net::RdmaRegionPtr region) {
        if (failure) {
          path_.fail(RouteReason::ucx_failed, failure);
          link_.session.abort(*receive, failure);
        }
        waiting_.push_back({source.number, receive,
                            plan(source, {chunk.extent()}, std::move(region)), chunk.memory,
                            [this, chunk] { chunks_.land(chunk, Route::ucx, &Receives::pulled); }});
      });
}

void UcxReader::flush() {
  while (!waiting_.empty()) {
    const auto next = waiting_.begin();
    if (next->receive->session == nullptr || next->read.pieces.empty()) {
      finish(waiting_, next);
    } else if (path_.is_open()) {
      issue(next);
    } else {
      return path_.open();
    }
  }
}

void UcxReader::issue(Fetches::iterator fetch) {
  if (issued_.empty() || !is_current(issued_.back())) last_progress_ = Clock::now();
  issued_.splice(issued_.end(), waiting_, fetch);
  fetch->generation = path_.generation();
  const std::shared_ptr<void> kept =
      fetch->memory ? fetch->memory : hold_unsettled(link_, shared_.fabric(), fetch->receive);
  path_.port().read(fetch->read, link_.guarded([this, fetch, kept](const Failure& failure) {
    take_outcome(fetch, failure);
  }));
}

void UcxReader::take_outcome(Fetches::iterator fetch, const Failure& failure) {
  if (!failure) {
    last_progress_ = Clock::now();
    return finish(issued_, fetch);
  }
  if (is_current(*fetch)) break_path(failure);
  waiting_.splice(waiting_.end(), issued_, fetch);
}

// All reads of a generation fail together.
void UcxReader::break_path(const Failure& cause) {
  bool is_again = false;
  for (Fetch& fetch : issued_) {
    if (is_current(fetch)) is_again |= std::exchange(fetch.has_failed, true);
  }
  is_again ? path_.fail(RouteReason::ucx_failed, cause) : path_.close(true);
}

// An adapter may be told to retry for ever, and Soft-RoCE does.
void UcxReader::check_progress() {
  if (issued_.empty() || !is_current(issued_.back()) ||
      Clock::now() - last_progress_ < path_.timeout())
    return;
  break_path(
      make_failure(Errc::timeout, "no RDMA read has ended in {:.3g} s", seconds(path_.timeout())));
}

void UcxReader::finish(Fetches& list, Fetches::iterator fetch) {
  const Fetch ended = std::move(*fetch);
  list.erase(fetch);
  link_.session.send_frame({.type = Frame::Type::ucx_fetched, .serial = ended.number});
  ended.then();
}

// The sender has the last word, since only it knows that its source has stayed as it was.
void UcxReader::complete(const PeerTransferPtr& receive, bool is_view) {
  placed_.reset();
  place_.reset();
  backend::Context& device = receive->server->context();
  const auto flush_then = [&](net::Done flushed) {
    shared_.staging.post([&device, flushed = std::move(flushed)] {
      flushed(attempt([&] { device.flush_rdma_writes(); }));
    });
  };
  const bool needs_flush = receive->region->on_gpu && shared_.gpu_direct(device)->needs_flush;
  const auto conclude = [this, receive, is_view](const Failure& failure) {
    if (failure) link_.session.abort(*receive, failure);
    if (receive->session == nullptr) return;
    if (!is_view) drain_stage(link_, receive, 0, receive->view.size());
    link_.session.receives.pulled(*receive);
  };
  // A put tells its caller, and by its notification the owner, that the bytes have landed.
  if (needs_flush && (!is_view || receive->is_served)) return flush_then(link_.guarded(conclude));
  // The flush may wait for the driver, so only the receive waits for it, and not its sender.
  if (needs_flush) flush_then(link_.tracked(receive, [] {}));
  conclude({});
}

void UcxReader::forgive() {
  for (Fetches* list : {&waiting_, &issued_}) {
    for (Fetch& fetch : *list) fetch.has_failed = false;
  }
}

void UcxReader::give_up(const Failure& cause) {
  for (const Fetches* list : {&waiting_, &issued_}) {
    for (const Fetch& fetch : *list) link_.session.abort(*fetch.receive, cause);
  }
}

bool UcxReader::is_overdue() {
  bool is_any = false;
  for (Fetch& fetch : issued_) {
    if (!fetch.memory && fetch.receive->session == nullptr && is_current(fetch))
      is_any |= std::exchange(fetch.was_over, true);
  }
  return is_any;
}

void UcxReader::close() {
  waiting_.clear();
  issued_.clear();
  place_.reset();
}

}  // namespace peerlane::transfer
