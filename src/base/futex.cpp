#include "base/futex.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace peerlane {

void futex_wait(const std::atomic<std::uint32_t>& word, std::uint32_t expected,
                Time deadline) noexcept {
  constexpr std::int64_t giga = 1'000'000'000;
  const std::int64_t count = std::chrono::nanoseconds(deadline.time_since_epoch()).count();
  const timespec until{.tv_sec = count / giga, .tv_nsec = count % giga};
  syscall(SYS_futex, &word, FUTEX_WAIT_BITSET_PRIVATE, expected,
          deadline == never ? nullptr : &until, nullptr, FUTEX_BITSET_MATCH_ANY);
}

void futex_wake_all(const std::atomic<std::uint32_t>& word) noexcept {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace peerlane
