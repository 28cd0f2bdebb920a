// Where the bytes of a view lie, in their logical order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "base/extent.hpp"

namespace peerlane {

/// Planes of rows of `width` bytes: one side of what one of the driver's copies can move.
struct Rows {
  [[nodiscard]] std::uint64_t bytes() const noexcept { return width * count * planes; }
  [[nodiscard]] Address row(std::uint64_t plane, std::uint64_t index) const noexcept {
    return begin + plane * plane_pitch + index * pitch;
  }

  Address begin = 0;
  std::uint64_t width = 0;
  std::uint64_t pitch = 0;
  std::uint64_t count = 1;
  std::uint64_t plane_pitch = 0;  ///< A multiple of `pitch`.
  std::uint64_t planes = 1;
};

/// A copy between two `Rows` that differ only in their addresses and pitches.
struct Box {
  template <class Visit>
  void for_each_row(Visit visit) const {
    for (std::uint64_t plane = 0; plane < to.planes; ++plane) {
      for (std::uint64_t row = 0; row < to.count; ++row)
        visit(to.row(plane, row), from.row(plane, row), to.width);
    }
  }

  Rows to;
  Rows from;
};

/// Makes a copy within host memory, on this thread.
void copy_on_host(const Box& box) noexcept;
/// The same for a fill. `pattern` is the first 8 bytes of the endless sequence from `to.begin`.
void fill_on_host(Extent to, std::uint64_t pattern) noexcept;

struct Dimension {
  std::uint64_t count = 1;
  std::int64_t stride = 0;

  friend bool operator==(Dimension, Dimension) = default;
};

/// Runs of bytes, each within one allocation: a lattice, or else a table. Constant once made.
struct Pattern {
  static constexpr std::size_t max_rank = 8;  ///< Of a lattice that is moved as one.

  [[nodiscard]] bool is_table() const noexcept { return !places.empty(); }
  [[nodiscard]] std::uint64_t runs() const noexcept {
    return is_table() ? places.size() : size / run_bytes;
  }
  /// As many as possible of the bytes at the start of `range`, which counts in logical order.
  [[nodiscard]] Rows first_rows(Extent range) const;

  std::uint64_t size = 0;
  Address origin = 0;
  std::uint64_t run_bytes = 0;  ///< 0 if they differ.
  /// The addresses and lengths of all runs are multiples of its lowest bit.
  std::uint64_t alignment = 0;

  std::vector<Dimension> dimensions{};  ///< Of a lattice's runs, innermost first.

  // A table's run `i` is at `origin + places[i] * unit`.
  std::vector<std::uint64_t> places{};
  std::uint64_t unit = 1;
  bool of_blocks = false;               ///< Its places number the blocks of one buffer.
  Extent place_bounds{};                ///< If so, each is within these, which may be loose.
  std::vector<std::uint64_t> starts{};  ///< If the runs differ: where each begins, and `size`.
  /// Null, or the lattice of more than `max_rank` dimensions whose runs it lists.
  std::shared_ptr<const Pattern> lattice{};

  /// No other pattern of this process ever has it, unlike its address.
  std::uint64_t identity = next_identity();

  /// With `kept_mutex` held: what is kept under `key`, which `make` gives the first time.
  template <class Make>
  std::shared_ptr<void> keep(const void* key, Make make) const {
    for (const auto& [owner, each] : kept) {
      if (owner == key) return each;
    }
    std::shared_ptr<void> made = make();
    return kept.emplace_back(key, std::move(made)).second;
  }

  /// What those who move its bytes keep for next time, each under a key of its own.
  mutable std::vector<std::pair<const void*, std::shared_ptr<void>>> kept{};
  mutable std::mutex kept_mutex{};

  static std::uint64_t next_identity() noexcept;
};

/// The bytes of a view, in logical order.
struct Selection {
  [[nodiscard]] std::uint64_t size() const noexcept { return range.size(); }
  [[nodiscard]] Selection part(std::uint64_t offset, std::uint64_t bytes) const {
    return {{range.begin + offset, range.begin + offset + bytes}, pattern};
  }
  /// At most two too few.
  [[nodiscard]] std::uint64_t runs() const noexcept;

  /// As many as possible of the bytes from `offset`, which is below `size()`.
  [[nodiscard]] Rows rows_at(std::uint64_t offset) const {
    if (pattern) return pattern->first_rows({range.begin + offset, range.end});
    return {range.begin + offset, size() - offset, size() - offset};
  }

  /// Calls `visit(extent)` for each run.
  template <class Visit>
  void for_each_run(Visit visit) const {
    for (std::uint64_t done = 0; done < size();) {
      const Rows rows = rows_at(done);
      Box{rows, rows}.for_each_row([&](Address at, Address, std::uint64_t bytes) {
        visit(Extent{at, at + bytes});
      });
      done += rows.bytes();
    }
  }

  /// Addresses; or with a pattern, places in its logical order.
  Extent range;
  std::shared_ptr<const Pattern> pattern{};
};

/// As many bytes in a row, from `start`.
inline Selection packed(const Selection& view, Address start = 0) {
  return {{start, start + view.size()}};
}

/// As much as one box can take, from `offset`, of a copy between selections of one size.
Box box_at(const Selection& to, const Selection& from, std::uint64_t offset);

template <class Visit>
void for_each_box(const Selection& to, const Selection& from, Visit visit) {
  for (std::uint64_t done = 0; done < to.size();) {
    const Box box = box_at(to, from, done);
    visit(box);
    done += box.to.bytes();
  }
}

}  // namespace peerlane
