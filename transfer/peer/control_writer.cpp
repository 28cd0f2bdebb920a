#include "transfer/peer/control_writer.hpp"

namespace peerlane::transfer {
namespace {

/// A write is *quick* if it follows the last within this, which is less than a round trip takes.
constexpr std::chrono::microseconds quick{10};
/// A transfer may need two writes: its bytes can come from the GPU just after its offer has left.
constexpr unsigned max_quick_writes = 1;
/// More would hold the peer's lock for long.
constexpr std::size_t max_written_now = Frame::longest_small + 4096;

}  // namespace

// A system call costs several times what posting a transfer does. So in a flood the caller leaves
// it to a network thread, and the next frames gather meanwhile.
bool ControlWriter::is_alone() {
  quick_writes_ = Clock::now() - last_end_ < quick ? quick_writes_ + 1 : 0;
  return quick_writes_ <= max_quick_writes && being_written_.size() <= max_written_now &&
         after_next_.empty() && !flood_.is_on();
}

void ControlWriter::write(std::string& frames) {
  if (is_writing_ || frames.empty()) return;
  being_written_.clear();
  being_written_.swap(frames);
  const auto make_done = [this] {
    net::Done done =
        link_.guarded([this, waiting = std::exchange(after_next_, {})](const Failure& failure) {
          if (failure) return link_.fail_soon(failure);
          is_writing_ = false;
          last_end_ = Clock::now();
          for (const auto& written : waiting) written();
        });
    is_writing_ = true;
    return done;
  };
  if (!is_alone()) {
    return socket_.write_next(being_written_, [this, done = make_done()](const Failure& failure) {
      flood_.let_gather();
      done(failure);
    });
  }
  if (socket_.write_now(being_written_, make_done)) last_end_ = Clock::now();
}

void ControlWriter::shrink() {
  if (!is_writing_) std::string().swap(being_written_);
}

}  // namespace peerlane::transfer
