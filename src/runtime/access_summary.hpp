#pragma once

#include <boost/icl/interval_set.hpp>

#include "scheduler/operation.hpp"

namespace peerlane::runtime {

/// Bytes of one device that several operations use alike.
struct Touched {
  void add_to(scheduler::Operation& operation, scheduler::Region& region) const;

  Area area;
  bool reads = false;
  bool writes = false;
  bool is_applications = false;
};

/// Sums up the accesses of operations that follow each other on one device.
class AccessSummary {
 public:
  /// Takes time for each run of its bytes.
  void add(const scheduler::Operation& operation);
  /// They are disjoint. Bytes count as read only if that comes before they are written.
  [[nodiscard]] std::vector<Touched> finish() const;

 private:
  using Interval = boost::icl::right_open_interval<Address>;
  using Bytes = boost::icl::interval_set<Address, std::less, Interval>;

  void add(const scheduler::Access& access, bool reads);

  Bytes inputs_;  ///< Read before they are written.
  Bytes written_;
  Bytes pooled_;
};

}  // namespace peerlane::runtime
