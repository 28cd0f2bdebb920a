#include "transfer/copy_queue.hpp"

#include <atomic>
#include <boost/container/static_vector.hpp>

namespace peerlane::transfer {
namespace {

/// While so many kernels of small copies run, the next ones gather.
constexpr std::size_t shared_depth = 2;
/// Far below what makes the driver block its caller.
constexpr std::size_t single_depth = 8;
constexpr std::uint64_t most_shared_bytes = std::uint64_t{32} << 20;

}  // namespace

void CopyQueue::add(Endpoint::Move move) {
  Line& line = move.plan.shared_runs > 0
                   ? lines_[0]
                   : lines_[lines_[2].moves.size() < lines_[1].moves.size() ? 2 : 1];
  line.moves.push_back(std::move(move));
  ++unfinished_;
}

bool CopyQueue::step() {
  bool progress = false;
  for (Line& line : lines_) {
    const bool shares = &line == lines_.data();
    if (line.issued < line.moves.size() &&
        line.running.size() < (shares ? shared_depth : single_depth)) {
      issue(line, shares);
      progress = true;
    }
    if (!line.running.empty()) progress |= reap(line);
  }
  return progress;
}

void CopyQueue::issue(Line& line, bool shares) {
  Batch& batch = line.running.emplace_back();
  batch.refusal = attempt([&] {
    if (!line.stream) line.stream = context_.make_stream(events_.on_fence);
    if (shares) return share(line, batch);
    const Endpoint::Move& move = line.moves[line.issued];
    copier_.copy(*line.stream, move.to, move.from, move.ends, move.plan);
  });
  line.issued += batch.moves;
  if (line.stream) batch.fence = line.stream->record();
}

void CopyQueue::share(Line& line, Batch& batch) {
  boost::container::static_vector<kernels::Copy, kernels::CopyKernels::most_copies> copies;
  std::uint64_t bytes = 0;
  for (batch.moves = 0; line.issued + batch.moves < line.moves.size(); ++batch.moves) {
    const Endpoint::Move& move = line.moves[line.issued + batch.moves];
    if (copies.size() + move.plan.shared_runs > decltype(copies)::static_capacity ||
        bytes >= most_shared_bytes)
      break;
    list_copies(move.to, move.from, copies);
    bytes += move.to.size();
  }
  ++signal_.value;
  if (copies.size() == 1 && signal_.flag != 0 &&
      copier_.copy_and_signal(*line.stream, copies[0], line.moves[line.issued].ends, signal_)) {
    batch.signal = signal_.value;
  } else {
    copier_.copy_each(*line.stream, {copies.data(), copies.size()});
  }
}

bool CopyQueue::reap(Line& line) {
  const Batch& first = line.running.front();
  Failure fault;
  const bool signalled =
      first.signal != 0 && std::atomic_ref(*static_cast<std::uint64_t*>(pointer_to(signal_.flag)))
                                   .load(std::memory_order_acquire) >= first.signal;
  if (!signalled && first.fence && !first.fence->poll(fault)) return false;
  if (fault) events_.on_fault(fault);
  for (std::size_t left = first.moves; left > 0; --left) {
    line.moves.front().done(fault ? fault : first.refusal);
    line.moves.pop_front();
  }
  line.issued -= first.moves;
  unfinished_ -= first.moves;
  line.running.pop_front();
  return true;
}

}  // namespace peerlane::transfer
