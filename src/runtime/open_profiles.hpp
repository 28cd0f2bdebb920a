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
  using Profiles = std::vector<std::shared_ptr<Profile>>;
  using List = std::shared_ptr<const Profiles>;

  /// Null if there are none, which costs one load.
  [[nodiscard]] List list() const {
    if (!any_.load(std::memory_order_acquire)) return {};
    const std::lock_guard lock(mutex_);
    return list_;
  }

  void open(std::shared_ptr<Profile> profile) {
    change([&](Profiles& profiles) {
      if (profiles.size() == most)
        raise(Errc::resource_limit, "{} profiles are open on this device; end some", most);
      profiles.push_back(std::move(profile));
    });
  }

  /// False if it was not open.
  bool close(const std::shared_ptr<Profile>& profile) {
    bool found = false;
    change([&](Profiles& profiles) { found = std::erase(profiles, profile) > 0; });
    return found;
  }

 private:
  /// Each costs every launch a little.
  static constexpr std::size_t most = 256;

  template <class Change>
  void change(Change apply) {
    const std::lock_guard lock(mutex_);
    Profiles profiles = *list_;
    apply(profiles);
    any_ = !profiles.empty();
    list_ = std::make_shared<const Profiles>(std::move(profiles));
  }

  std::atomic<bool> any_{false};
  mutable std::mutex mutex_;
  List list_ = std::make_shared<const Profiles>();
};

}  // namespace peerlane::runtime
