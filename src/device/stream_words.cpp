#include "device/stream_words.hpp"

#include <mutex>

namespace peerlane::device {

StreamWords::StreamWords(backend::Context& context)
    : memory_(
          std::make_unique<memory::Block>(context, backend::Space::pinned, slots * cache_line)) {
  for (Slot slot = 0; slot < slots; ++slot) free_.push_back(slot);
}

StreamWords::~StreamWords() {
  reap(watched_, false);
  reap(leaving_, false);
  if (!watched_.empty() || !leaving_.empty()) std::ignore = memory_.release();
}

StreamWords::Slot StreamWords::take() {
  const std::lock_guard lock(mutex_);
  if (free_.empty()) {
    reap(leaving_, false);
    reap(watched_, false);
  }
  if (free_.empty())
    raise(Errc::resource_limit,
          "streams have yet to reach {} transfers and waits; let them catch up first", slots);
  const Slot slot = free_.front();
  free_.pop_front();
  new (&(*this)[slot]) kernels::StepWords{};
  return slot;
}

void StreamWords::watch(Slot slot, Done done) {
  const std::lock_guard lock(mutex_);
  if (done) ++awaited_;
  (done ? watched_ : leaving_).push_back({slot, std::move(done)});
}

void StreamWords::reap(std::vector<Watch>& watches, bool all) {
  std::erase_if(watches, [&](Watch& each) {
    if (!all && (*this)[each.slot].ended != kernels::StepWords::gone) return false;
    if (each.done) due_.push_back(std::move(each.done));
    free_.push_back(each.slot);
    return true;
  });
}

bool StreamWords::poll(const Failure& fault) {
  if (!is_busy()) return false;
  std::unique_lock lock(mutex_);
  reap(watched_, fault != nullptr);
  if (due_.empty()) return false;
  const std::vector<Done> due = std::exchange(due_, {});
  awaited_ -= due.size();
  lock.unlock();
  for (const Done& done : due) done(fault);
  return true;
}

}  // namespace peerlane::device
