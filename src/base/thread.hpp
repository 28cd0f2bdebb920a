#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <thread>

namespace peerlane {

/// Starts a named thread that leaves the process's signals to the application's threads.
/// Throws `resource_limit`.
std::thread start_thread(const std::string& name, std::function<void()> body);

// These two choose among the processors that the calling thread was given. They leave things as
// they are if `cpus` has all of those or none, or if the system refuses.
/// Keeps the calling thread, which must be one of ours, on `cpus`, if they are at least one in
/// `min_share` of its own. The threads that it starts with `start_thread` are not kept there.
void confine_thread(std::span<const unsigned> cpus, unsigned min_share) noexcept;
/// Runs `work` on `cpus`, so that the memory which it first touches is near them, unless the
/// caller's memory policy says otherwise. That may take another thread. Throws as `work` does.
void run_on_cpus(std::span<const unsigned> cpus, const std::function<void()>& work);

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
