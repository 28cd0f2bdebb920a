#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/extent.hpp"

namespace peerlane {

/// Runs of `width` bytes, `pitch` apart: what one of the driver's copies can move.
struct Rows {
  Address begin = 0;
  std::uint64_t width = 0;
  std::uint64_t pitch = 0;
  std::uint64_t count = 1;
};

namespace detail {

/// Where the bytes of a strided view lie, with neighbours merged into runs. Immutable.
class Layout : public std::enable_shared_from_this<Layout> {
 public:
  static constexpr std::size_t max_rank = 8;

  /// Throws `invalid_argument` unless every byte lies within `parent`.
  Layout(Extent parent, std::span<const std::uint64_t> shape, std::span<const std::int64_t> strides,
         std::uint64_t element_bytes, std::uint64_t origin);

  [[nodiscard]] std::uint64_t size() const noexcept { return size_; }
  [[nodiscard]] std::uint64_t run_bytes() const noexcept { return run_bytes_; }
  /// From its lowest byte to its highest.
  [[nodiscard]] Extent bounds() const noexcept { return bounds_; }

  /// As many as possible of the bytes at the start of `range`, which counts in logical order.
  [[nodiscard]] Rows first_rows(Extent range) const;

 private:
  struct Dimension {
    std::uint64_t count;
    std::int64_t stride;
  };

  Address origin_;
  std::uint64_t size_;
  std::uint64_t run_bytes_;
  Extent bounds_;
  std::vector<Dimension> outer_;  ///< Of runs, innermost first.
};

}  // namespace detail

/// The bytes of a view, in logical order.
struct Selection {
  /// Addresses; or with a layout, places in its logical order.
  Extent range;
  std::shared_ptr<const detail::Layout> layout{};

  [[nodiscard]] std::uint64_t size() const noexcept { return range.size(); }
  [[nodiscard]] Selection part(std::uint64_t offset, std::uint64_t bytes) const {
    return {{range.begin + offset, range.begin + offset + bytes}, layout};
  }

  /// Calls `visit(rows, offset)`, where `offset` counts the bytes before them.
  template <class Visit>
  void for_each_piece(Visit visit) const {
    for (std::uint64_t done = 0; done < size();) {
      const Rows rows = layout ? layout->first_rows({range.begin + done, range.end})
                               : Rows{range.begin, size(), size()};
      visit(rows, done);
      done += rows.width * rows.count;
    }
  }

  /// Calls `visit(extent, offset)` for each run.
  template <class Visit>
  void for_each_run(Visit visit) const {
    for_each_piece([&](Rows rows, std::uint64_t offset) {
      for (std::uint64_t row = 0; row < rows.count; ++row) {
        const Address begin = rows.begin + row * rows.pitch;
        visit(Extent{begin, begin + rows.width}, offset + row * rows.width);
      }
    });
  }
};

/// Sorts `extents`, and joins those that touch. Returns whether any two shared a byte.
bool coalesce(std::vector<Extent>& extents);

}  // namespace peerlane
