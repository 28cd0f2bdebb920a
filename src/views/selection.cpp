#include "views/selection.hpp"

#include <atomic>
#include <cstring>

namespace peerlane {
namespace {

/// The driver takes only pitches that are positive, at least a row wide, and of 31 bits.
bool is_pitch(std::uint64_t pitch, std::uint64_t width) {
  return pitch >= width && pitch >> 31 == 0;
}

std::uint64_t run_at(const Pattern& ragged, std::uint64_t place) {
  const auto next = std::upper_bound(ragged.starts.begin(), ragged.starts.end(), place);
  return static_cast<std::uint64_t>(next - ragged.starts.begin()) - 1;
}

Rows first_of_table(const Pattern& table, Extent range) {
  const bool ragged = table.run_bytes == 0;
  std::uint64_t run = ragged ? run_at(table, range.begin) : range.begin / table.run_bytes;
  const std::uint64_t start = ragged ? table.starts[run] : run * table.run_bytes;
  const Address begin = table.origin + table.places[run] * table.unit + (range.begin - start);
  std::uint64_t end = ragged ? table.starts[run + 1] : start + table.run_bytes;
  for (; table.of_blocks && end < range.end && table.places[run + 1] == table.places[run] + 1;
       ++run)
    end += table.run_bytes;
  const std::uint64_t width = std::min(end, range.end) - range.begin;
  return {begin, width, width};
}

Rows first_of_lattice(const Pattern& lattice, Extent range) {
  const std::vector<Dimension>& dimensions = lattice.dimensions;
  const std::uint64_t within = range.begin % lattice.run_bytes;
  const std::uint64_t run = range.begin / lattice.run_bytes;
  const std::uint64_t width = std::min(lattice.run_bytes - within, range.size());
  Rows rows{lattice.origin + within, width, width};
  for (std::uint64_t rest = run; const auto [count, stride] : dimensions) {
    rows.begin += rest % count * static_cast<std::uint64_t>(stride);
    rest /= count;
  }

  const auto pitch = static_cast<std::uint64_t>(dimensions[0].stride);
  if (width < lattice.run_bytes || !is_pitch(pitch, width)) return rows;
  const std::uint64_t count = dimensions[0].count;
  rows.pitch = pitch;
  rows.count = std::min(count - run % count, range.size() / width);

  if (rows.count < count || dimensions.size() < 2 || dimensions[1].stride < 0) return rows;
  const auto plane_pitch = static_cast<std::uint64_t>(dimensions[1].stride);
  if (plane_pitch % pitch != 0 || plane_pitch / pitch < count) return rows;
  rows.plane_pitch = plane_pitch;
  rows.planes = std::min(dimensions[1].count - run / count % dimensions[1].count,
                         range.size() / (width * count));
  return rows;
}

}  // namespace

void copy_on_host(const Box& box) noexcept {
  box.for_each_row([](Address to, Address from, std::uint64_t bytes) {
    std::memcpy(pointer_to(to), pointer_to(from), bytes);
  });
}

void fill_on_host(Extent to, std::uint64_t pattern) noexcept {
  for (; to.size() >= sizeof pattern; to.begin += sizeof pattern)
    std::memcpy(pointer_to(to.begin), &pattern, sizeof pattern);
  std::memcpy(pointer_to(to.begin), &pattern, to.size());
}

std::uint64_t Pattern::next_identity() noexcept {
  static std::atomic<std::uint64_t> last{0};
  return last.fetch_add(1, std::memory_order_relaxed) + 1;
}

Rows Pattern::first_rows(Extent range) const {
  return is_table() ? first_of_table(*this, range) : first_of_lattice(*this, range);
}

std::uint64_t Selection::runs() const noexcept {
  if (!pattern || size() == 0) return 1;
  if (pattern->run_bytes != 0) return std::max<std::uint64_t>(size() / pattern->run_bytes, 1);
  return run_at(*pattern, range.end - 1) - run_at(*pattern, range.begin) + 1;
}

Box box_at(const Selection& to, const Selection& from, std::uint64_t offset) {
  Box box{to.rows_at(offset), from.rows_at(offset)};
  // The wider side is cut into rows like the other's, and then the taller side into planes.
  const std::uint64_t width = std::min(box.to.width, box.from.width);
  for (Rows* side : {&box.to, &box.from}) {
    if (side->width > width)
      *side = {side->begin, width, width, is_pitch(width, width) ? side->width / width : 1};
  }
  const std::uint64_t count = std::min(box.to.count, box.from.count);
  for (Rows* side : {&box.to, &box.from}) {
    if (side->count == count) continue;
    *side = {side->begin, width, side->pitch, count, count * side->pitch, side->count / count};
  }
  box.to.planes = box.from.planes = count == 1 ? 1 : std::min(box.to.planes, box.from.planes);
  return box;
}

}  // namespace peerlane
