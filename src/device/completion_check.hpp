#pragma once

#include <atomic>
#include <utility>

#include "backend/backend.hpp"
#include "base/clock.hpp"
#include "base/prefetch.hpp"
#include "kernels/copy_kernels.hpp"
#include "memory/block.hpp"

namespace peerlane::device {

/// Asking the driver about a fence takes up to a microsecond, under a lock that the application's
/// own calls need. So one whose end should show in some other way is asked about only this often,
/// in case it does not.
inline constexpr std::chrono::microseconds idle_query_interval{50};

/// Pinned words for signals, each on a cache line of its own and 0 at first.
class SignalFlags {
 public:
  SignalFlags(backend::Context& context, std::size_t count)
      : block_(context, backend::Space::pinned, context.is_host() ? 0 : count * cache_line) {
    for (Address flag = block_.extent().begin; flag < block_.extent().end; flag += cache_line)
      word_at(flag) = 0;
  }

  /// 0 on `host`, which has none.
  Address operator[](std::size_t index) const noexcept {
    return block_.extent().empty() ? 0 : block_.extent().begin + index * cache_line;
  }

  static std::atomic_ref<std::uint64_t> word_at(Address flag) noexcept {
    return std::atomic_ref(*static_cast<std::uint64_t*>(pointer_to(flag)));
  }

 private:
  memory::Block block_;
};

/// How a server learns that what it has put in a stream is over.
struct CompletionCheck {
  /// As `Fence::poll`.
  bool has_come(Failure& fault) {
    if (signal.flag == 0) return fence->poll(fault);
    if (SignalFlags::word_at(signal.flag).load(std::memory_order_acquire) >= signal.value)
      return true;
    // A fault gives no signal.
    const Time now = Clock::now();
    if (now < next_query) return false;
    return std::exchange(next_query, now + idle_query_interval) != Time{} && fence->poll(fault);
  }

  backend::FencePtr fence{};
  kernels::Signal signal{};  ///< If the last of the work gives one, ahead of the fence.
  Time next_query{};
};

}  // namespace peerlane::device
