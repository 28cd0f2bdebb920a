#pragma once

#include <peerlane/detail/fwd.hpp>
#include <peerlane/future.hpp>

#include <chrono>
#include <memory>

namespace peerlane {

/// A counted, thread-safe token for the launches of one device since `Device::start_profile`.
/// Profiles may nest and overlap. Dropping the last token of one that has not ended abandons it.
class Profile {
 public:
  /// No profile; `end` refuses it.
  Profile() noexcept = default;

  /// The time on the device's own clock, from the start of the first of those launches to the end
  /// of the last. It fails if one of them does. Never waits; throws `invalid_argument` the second
  /// time.
  [[nodiscard]] Future<std::chrono::nanoseconds> end() const;

 private:
  friend struct detail::Handles;

  std::shared_ptr<detail::Stopwatch> stopwatch_;
};

}  // namespace peerlane
