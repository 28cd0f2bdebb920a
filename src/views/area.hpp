// Sets of bytes, without an order: what operations conflict by.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/extent.hpp"

namespace peerlane {

/// A scattered set of bytes that answers without listing its runs. Immutable.
class Mask {
 public:
  Mask() = default;
  Mask(const Mask&) = delete;
  Mask& operator=(const Mask&) = delete;
  virtual ~Mask() = default;

  /// The lowest of its bytes in `window`, which is not empty, and some that follow it without a
  /// gap. They may reach out of the window at either end. Empty if there is none.
  [[nodiscard]] virtual Extent first_in(Extent window) const = 0;
  /// About how many runs it has.
  [[nodiscard]] virtual std::uint64_t pieces() const = 0;

  /// The step of its outermost dimension, if it has one; else 0.
  [[nodiscard]] virtual std::uint64_t period() const = 0;
  /// As `Area::phase`.
  [[nodiscard]] virtual Extent phase(std::uint64_t period) const = 0;

  /// The mask that it stands for, if it has put off working that out.
  [[nodiscard]] virtual const Mask& resolved() const { return *this; }

  // Short cuts. They answer false where they cannot tell.
  [[nodiscard]] virtual bool equals(const Mask& other) const = 0;
  [[nodiscard]] virtual bool avoids(const Mask& /*other*/) const { return false; }
};

inline Extent phase_of(Extent extent, std::uint64_t period) noexcept {
  return extent.size() < period
             ? Extent{extent.begin % period, extent.begin % period + extent.size()}
             : Extent{};
}

/// The bytes of `mask` within `bounds`, or without a mask all of those.
struct Area {
  /// The lowest of its bytes in `window`, and some that follow it there without a gap; or empty.
  [[nodiscard]] Extent first_in(Extent window) const {
    window = window.within(bounds);
    return mask && !window.empty() ? mask->first_in(window).within(window) : window;
  }

  template <class Visit>
  void for_each_run(Visit visit) const {
    for (Extent run = first_in(bounds); !run.empty(); run = first_in({run.end, bounds.end}))
      visit(run);
  }

  [[nodiscard]] std::uint64_t pieces() const { return mask ? mask->pieces() : 1; }
  /// Where its bytes fall within a period: from below `period`, for less than that. Empty if they
  /// may fall anywhere. The columns of a matrix differ in this.
  [[nodiscard]] Extent phase(std::uint64_t period) const {
    return mask ? mask->phase(period) : phase_of(bounds, period);
  }
  /// False may also mean that it would take long to tell.
  [[nodiscard]] bool covers(const Area& other) const;

  Extent bounds;
  std::shared_ptr<const Mask> mask{};
};

/// As `Area::first_in`, of the bytes that both have. Adds the work that it took to `steps`: at most
/// the runs of the simpler one.
Extent first_common(const Area& one, const Area& other, Extent window, std::uint64_t& steps);

inline bool overlap(const Area& one, const Area& other) {
  std::uint64_t steps = 0;
  return one.bounds.overlaps(other.bounds) && !first_common(one, other, one.bounds, steps).empty();
}

/// Sorts `extents`, and joins those that touch. Returns a byte that two of them had, if any.
std::optional<Address> coalesce(std::vector<Extent>& extents);

}  // namespace peerlane
