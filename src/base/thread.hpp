#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <thread>

namespace peerlane {

/// Starts a named thread that leaves the process's signals to the application's threads.
/// Throws `resource_limit`.
std::thread start_thread(const std::string& name, std::function<void()> body);

/// The processors that this process may run on.
unsigned usable_cores() noexcept;

/// Remembers the process that made it. A forked child has the memory but not the threads, so it
/// must neither use nor destroy what they share.
class Birthplace {
 public:
  Birthplace();

  [[nodiscard]] bool forked() const noexcept {
    return generation_ != forks.load(std::memory_order_relaxed);
  }

 private:
  static inline std::atomic<std::uint32_t> forks{0};

  std::uint32_t generation_;
};

/// Keeps `object` from ever being destroyed: what a forked child does in place of dropping it.
void abandon(std::shared_ptr<const void> object) noexcept;

}  // namespace peerlane
