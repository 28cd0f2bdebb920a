#pragma once

#include <atomic>

#include "runtime/local_device.hpp"

namespace peerlane::runtime {

/// Bytes that do not exist, at addresses that no memory has. Operations that share no buffer are
/// ordered, and pass on their failures, by touching these.
class DependencyToken {
 public:
  static constexpr std::uint64_t size = std::uint64_t{1} << 31;

  DependencyToken(Scheduler& scheduler, DeviceState& device)
      : scheduler_(scheduler), device_(device) {
    static std::atomic<std::uint64_t> made{0};
    const Address start = std::uint64_t{1} << 63 | (made++ % size) * size;
    auto region = std::make_unique<Region>();
    region->extent = {start, start + size};
    scheduler.add_wrapped(device, *region);
    region_ = region.release();
  }
  DependencyToken(const DependencyToken&) = delete;
  DependencyToken& operator=(const DependencyToken&) = delete;
  ~DependencyToken() { scheduler_.drop(device_, *region_); }

  /// `places` count from its start. It must outlive the operation's submission.
  void touch(Operation& operation, Extent places, bool reads, bool writes) const {
    const Address start = region_->extent.begin;
    operation.touch(*region_, {start + places.begin, start + places.end}, reads, writes);
  }

 private:
  Scheduler& scheduler_;
  DeviceState& device_;
  Region* region_;
};

}  // namespace peerlane::runtime
