#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "base/failure.hpp"

namespace peerlane::runtime {

struct Profile;

/// The profiles of one device that have started and not ended. Thread-safe.
class OpenProfiles {
 public:
  /// Calls `visit(profile)` for each. None closes while the result lives, so a launch that is
  /// submitted meanwhile comes before their ends. If none is open, it costs one load.
  template <class Visit>
  [[nodiscard]] std::unique_lock<std::mutex> hold(Visit visit) {
    if (!any_.load(std::memory_order_acquire)) return {};
    std::unique_lock lock(mutex_);
    for (const auto& profile : profiles_) visit(*profile);
    return lock;
  }

  [[nodiscard]] bool empty() const noexcept { return !any_.load(std::memory_order_acquire); }

  void open(std::shared_ptr<Profile> profile) {
    const std::lock_guard lock(mutex_);
    if (profiles_.size() == max_open)
      raise(Errc::resource_limit, "{} profiles are open on this device; end some", max_open);
    profiles_.push_back(std::move(profile));
    any_ = true;
  }

  /// False if it was not open.
  bool close(const std::shared_ptr<Profile>& profile) {
    const std::lock_guard lock(mutex_);
    const bool found = std::erase(profiles_, profile) > 0;
    any_ = !profiles_.empty();
    return found;
  }

 private:
  /// Each costs every launch a little.
  static constexpr std::size_t max_open = 256;

  std::atomic<bool> any_{false};
  std::mutex mutex_;
  std::vector<std::shared_ptr<Profile>> profiles_;
};

}  // namespace peerlane::runtime
