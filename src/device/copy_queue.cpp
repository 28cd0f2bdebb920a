#include "device/copy_queue.hpp"

#include <algorithm>
#include <boost/container/static_vector.hpp>

namespace peerlane::device {
namespace {

/// While so many batches of a line run, the next copies gather.
constexpr std::size_t line_depth = 2;
constexpr std::size_t first_staging_line = 3;
/// A batch takes no more copies once it has this much, so that the first do not wait long.
constexpr std::uint64_t batch_bytes = std::uint64_t{32} << 20;
/// Nor more that are each a call of the driver's.
constexpr std::size_t batch_calls = 16;

std::size_t runs_in_a_kernel(const Plan& plan) {
  return plan.is_one_local_run ? 1 : plan.shared_runs;
}

}  // namespace

CopyQueue::CopyQueue(backend::Context& context, Copier& copier, Address flag, Events events)
    : context_(context), copier_(copier), signal_{flag, 0}, events_(std::move(events)) {
  for (Line& line : std::span(lines_).subspan(first_staging_line))
    line.stream = context.make_stream(events_.on_fence);
}

CopyQueue::Line& CopyQueue::line_for(const Move& move) {
  if (move.direction) return lines_[first_staging_line + static_cast<std::size_t>(*move.direction)];
  if (move.plan.shared_runs > 0 || move.to.size() <= 64 << 10) return lines_[0];
  return lines_[lines_[2].moves.size() < lines_[1].moves.size() ? 2 : 1];
}

void CopyQueue::add(Move move) {
  assert(thread_.is_this_one());
  line_for(move).moves.push_back(std::move(move));
  ++unfinished_;
}

bool CopyQueue::step() {
  assert(thread_.is_this_one());
  bool progress = false;
  const bool sweeps = std::exchange(must_sweep_, false);
  for (Line& line : lines_) {
    if (sweeps) sweep(line);
    while (line.issued < line.moves.size() &&
           (line.running.size() < line_depth || line.moves.front().direction)) {
      issue(line);
      progress = true;
    }
    if (!line.running.empty()) progress |= reap(line);
  }
  return progress;
}

void CopyQueue::sweep(Line& line) {
  const auto waiting = line.moves.begin() + static_cast<std::ptrdiff_t>(line.issued);
  const auto dropped = std::stable_partition(waiting, line.moves.end(), [](const Move& move) {
    return move.is_abandoned == nullptr || !*move.is_abandoned;
  });
  for (auto move = dropped; move != line.moves.end(); ++move, --unfinished_)
    move->done(make_failure(Errc::cancelled, "its transfer is over"));
  line.moves.erase(dropped, line.moves.end());
}

void CopyQueue::issue(Line& line) {
  Batch& batch = line.running.emplace_back();
  batch.refusal = attempt([&] {
    if (!line.stream) line.stream = context_.make_stream(events_.on_fence);
    const Move& first = line.moves[line.issued];
    if (first.direction)
      return copier_.copy(*line.stream, first.to, first.from, first.ends, first.plan);
    const bool has_company = line.issued + 1 < line.moves.size() && first.to.size() < batch_bytes;
    first.plan.shared_runs > 0 || (first.plan.is_one_local_run && has_company)
        ? share(line, batch)
        : copy_apart(line, batch);
  });
  line.issued += batch.moves;
  if (line.stream) batch.completion.fence = line.stream->record();
}

void CopyQueue::copy_apart(Line& line, Batch& batch) {
  batch.moves = 0;
  for (std::uint64_t bytes = 0; line.issued + batch.moves < line.moves.size() &&
                                batch.moves < batch_calls && bytes < batch_bytes;) {
    const Move& move = line.moves[line.issued + batch.moves++];
    copier_.copy(*line.stream, move.to, move.from, move.ends, move.plan);
    bytes += move.to.size();
  }
}

void CopyQueue::share(Line& line, Batch& batch) {
  boost::container::static_vector<kernels::Copy, kernels::CopyKernels::max_copies> copies;
  std::uint64_t bytes = 0;
  for (batch.moves = 0; line.issued + batch.moves < line.moves.size(); ++batch.moves) {
    const Move& move = line.moves[line.issued + batch.moves];
    const std::size_t runs = runs_in_a_kernel(move.plan);
    if (runs == 0 || copies.size() + runs > decltype(copies)::static_capacity ||
        bytes >= batch_bytes || move.to.size() >= batch_bytes)
      break;
    list_copies(move.to, move.from, copies);
    bytes += move.to.size();
  }
  ++signal_.value;
  if (copies.size() == 1 && &line == lines_.data() && signal_.flag != 0 &&
      copier_.copy_and_signal(*line.stream, copies[0], line.moves[line.issued].ends, signal_)) {
    batch.completion.signal = signal_;
  } else {
    copier_.copy_each(*line.stream, {copies.data(), copies.size()});
  }
}

bool CopyQueue::reap(Line& line) {
  Batch& first = line.running.front();
  Failure fault;
  if (first.completion.fence && !first.completion.has_come(fault)) return false;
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

}  // namespace peerlane::device
