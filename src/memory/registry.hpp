#pragma once

#include <boost/container/small_vector.hpp>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "backend/segment.hpp"
#include "base/clock.hpp"
#include "base/spin.hpp"

namespace peerlane::memory {

/// Names a range of a registry, without keeping it alive.
struct Registration {
  /// No other range of this process ever has it, unlike its address. 0 for none.
  std::uint64_t id = 0;
  Extent extent;
  backend::Sharing sharing = backend::Sharing::none;
  /// Of the application's memory, whose end the registry does not see.
  std::shared_ptr<const backend::ApplicationSegment> application{};
  /// With an IPC handle: what must be kept while a peer has it mapped.
  std::shared_ptr<const void> owner{};
};

using Registrations = boost::container::small_vector<Registration, 1>;

/// The ranges of one context's memory that pools hold. A transport that has made a handle for a
/// range knows it by its id, and hears when it goes, so it never takes new memory at an old address
/// for the old. Thread-safe.
class Registry {
 public:
  /// It keeps `segment`, which is null for plain memory, until the range is removed.
  void add(Extent extent, std::shared_ptr<backend::Segment> segment, bool is_exportable);
  /// Revokes the handles of the range that begins there, on this thread. False if it has no
  /// segment, so that the caller must free it.
  bool remove(Address start) noexcept;

  /// The range that holds all of `extent`.
  [[nodiscard]] Registration find(Extent extent) const;
  /// For the application's memory. It keeps no entry, since the id comes from the driver's own.
  static Registration name(std::shared_ptr<const backend::ApplicationSegment> segment,
                           backend::Sharing sharing);
  /// Null if the range has been removed.
  [[nodiscard]] std::shared_ptr<const backend::Segment> segment_of(const Registration& range) const;
  /// Notes that `holder` has a handle for the range, in place of any that it had. False if the
  /// range has been removed.
  bool add_handle(const Registration& range, const std::string& holder,
                  std::function<void()> revoke);

  /// Whether a handle was revoked a moment ago, so that memory may yet come free.
  [[nodiscard]] bool is_draining() const;

 private:
  struct Entry {
    Registration range;
    std::shared_ptr<backend::Segment> segment;
    std::map<std::string, std::function<void()>> handles{};
  };

  mutable SpinMutex mutex_;
  std::map<Address, Entry> entries_;
  Time draining_until_;
};

}  // namespace peerlane::memory
