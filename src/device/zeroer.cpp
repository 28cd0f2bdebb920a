#include "device/zeroer.hpp"

#include <cstring>
#include <thread>

#include "base/spin.hpp"

namespace peerlane::device {

Failure Zeroer::zero(Extent extent, bool is_host_memory) {
  if (extent.empty()) return {};
  if (is_host_memory) {
    std::memset(pointer_to(extent.begin), 0, extent.size());
    return {};
  }
  std::unique_lock lock(mutex_);
  if (!stream_) stream_ = context_->make_stream([] {});
  stream_->fill(extent, 0);
  const backend::FencePtr fence = stream_->record();
  lock.unlock();

  Failure fault;
  for (Spinner spinner; !fence->poll(fault);) {
    if (const auto waited = spinner.pause(); waited > Spinner::limit())
      std::this_thread::sleep_for(
          std::min<Clock::duration>(waited / 32, std::chrono::milliseconds(1)));
  }
  return fault;
}

}  // namespace peerlane::device
