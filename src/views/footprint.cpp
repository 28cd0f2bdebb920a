#include "views/footprint.hpp"

#include <array>
#include <bit>
#include <cstdlib>
#include <numeric>

#include "base/wide.hpp"
#include "views/views.hpp"

namespace peerlane {
namespace {

/// `Shape` is what a kind of mask consists of.
template <class Shape>
class MaskOf final : public Mask {
 public:
  explicit MaskOf(Shape shape) : shape_(std::move(shape)) {}

  [[nodiscard]] Extent first_in(Extent window) const override { return shape_.first_in(window); }
  [[nodiscard]] std::uint64_t pieces() const override { return shape_.pieces; }
  [[nodiscard]] std::uint64_t period() const override {
    if constexpr (requires { shape_.levels; }) return shape_.levels.back().stride;
    return 0;
  }
  [[nodiscard]] Extent phase([[maybe_unused]] std::uint64_t period) const override {
    if constexpr (requires { shape_.levels; }) return shape_.phase(period);
    return {};
  }
  [[nodiscard]] bool equals(const Mask& other) const override {
    const auto* const like = dynamic_cast<const MaskOf*>(&other.resolved());
    return like != nullptr && like->shape_ == shape_;
  }
  [[nodiscard]] bool avoids(const Mask& other) const override {
    const auto* const like = dynamic_cast<const MaskOf*>(&other.resolved());
    return like != nullptr && shape_.avoids(like->shape_);
  }

 private:
  Shape shape_;
};

template <class Shape>
Area area_of(Extent bounds, Shape shape) {
  return {bounds, std::make_shared<const MaskOf<Shape>>(std::move(shape))};
}

/// A lattice whose strides are positive, each at least the reach of all before it.
struct Nest {
  struct Level {
    std::uint64_t count;
    std::uint64_t stride;
    bool operator==(const Level&) const = default;
  };

  [[nodiscard]] Extent first_in(Extent window) const {
    std::array<std::uint64_t, 64> index;  // Each level at least doubles a size of 64 bits.
    const Address wanted = std::max(window.begin, origin);
    Address at = origin;
    for (std::size_t i = levels.size(); i-- > 0;) {
      index[i] = std::min((wanted - at) / levels[i].stride, levels[i].count - 1);
      at += index[i] * levels[i].stride;
    }
    if (wanted < at + run) return {at, at + run};
    for (std::size_t i = 0; i < levels.size(); ++i) {
      if (index[i] + 1 < levels[i].count)
        return {at + levels[i].stride, at + levels[i].stride + run};
      at -= index[i] * levels[i].stride;
    }
    return {};
  }

  [[nodiscard]] Extent phase(std::uint64_t period) const {
    Extent reach{origin, origin + run};
    for (const Level& level : levels)
      reach.end += level.stride % period != 0 ? (level.count - 1) * level.stride : 0;
    return phase_of(reach, period);
  }

  /// Columns of one matrix: they take different places within a period that both repeat in.
  [[nodiscard]] bool avoids(const Nest& other) const {
    const auto differ_in = [&](std::uint64_t period) {
      const Extent own = phase(period);
      const Extent others = other.phase(period);
      const std::uint64_t gap = (others.begin + period - own.begin) % period;
      return !own.empty() && !others.empty() && gap >= own.size() && gap + others.size() <= period;
    };
    return std::any_of(levels.begin(), levels.end(), [&](const Level& one) {
      return std::any_of(other.levels.begin(), other.levels.end(), [&](const Level& two) {
        return differ_in(std::gcd(one.stride, two.stride));
      });
    });
  }

  bool operator==(const Nest&) const = default;

  Address origin = 0;
  std::uint64_t run = 0;
  std::uint64_t pieces = 1;
  std::vector<Level> levels{};
};

/// A bit for each block from `origin`.
struct Bitmap {
  [[nodiscard]] Extent first_in(Extent window) const {
    if (window.end <= origin) return {};
    const std::uint64_t first = (std::max(window.begin, origin) - origin) / block;
    const std::uint64_t last =
        std::min<std::uint64_t>((window.end - 1 - origin) / block / 64, words.size() - 1);
    std::uint64_t wanted = ~std::uint64_t{0} << first % 64;
    for (std::uint64_t i = first / 64; i <= last; ++i, wanted = ~std::uint64_t{0}) {
      const std::uint64_t word = words[i] & wanted;
      if (word == 0) continue;
      const auto bit = static_cast<unsigned>(std::countr_zero(word));
      const Address begin = origin + (i * 64 + bit) * block;
      return {begin, begin + static_cast<unsigned>(std::countr_one(word >> bit)) * block};
    }
    return {};
  }

  /// Page sets of one pool: their words line up.
  [[nodiscard]] bool avoids(const Bitmap& other) const {
    const Bitmap& low = origin < other.origin ? *this : other;
    const Bitmap& high = origin < other.origin ? other : *this;
    const std::uint64_t distance = high.origin - low.origin;
    if (block != other.block || distance % block != 0 || distance / block % 64 != 0) return false;
    std::uint64_t common = 0;
    for (std::uint64_t i = distance / block / 64, j = 0;
         i < low.words.size() && j < high.words.size(); ++i, ++j)
      common |= low.words[i] & high.words[j];
    return common == 0;
  }

  bool operator==(const Bitmap&) const = default;

  Address origin = 0;
  std::uint64_t block = 0;
  std::uint64_t pieces = 0;
  std::vector<std::uint64_t> words{};
};

struct SortedRuns {
  [[nodiscard]] Extent first_in(Extent window) const {
    const auto found = std::partition_point(runs.begin(), runs.end(),
                                            [&](Extent run) { return run.end <= window.begin; });
    return found != runs.end() ? *found : Extent{};
  }
  [[nodiscard]] bool avoids(const SortedRuns& other) const {
    return family && family == other.family && this != &other;
  }

  bool operator==(const SortedRuns& other) const { return runs == other.runs; }

  std::uint64_t pieces = 0;
  std::vector<Extent> runs{};
  std::shared_ptr<const void> family{};  ///< Of those that `disjoint_areas` has made together.
};

/// Of a whole lattice; nothing if its dimensions interleave.
std::optional<Footprint> of_lattice(const Pattern& lattice) {
  const Extent bounds = bounds_of(lattice);
  std::vector<Dimension> dimensions = lattice.dimensions;
  std::sort(dimensions.begin(), dimensions.end(),
            [](Dimension a, Dimension b) { return std::abs(a.stride) < std::abs(b.stride); });
  Footprint footprint{{bounds}};
  Nest nest{bounds.begin, lattice.run_bytes};
  std::uint64_t reach = nest.run;
  for (const auto [count, signed_stride] : dimensions) {
    const auto stride = static_cast<std::uint64_t>(std::abs(signed_stride));
    if (count == 1) continue;
    if (nest.levels.empty() && stride <= nest.run) {
      if (stride < nest.run) footprint.named_twice = bounds.begin + stride;
      nest.run += (count - 1) * stride;
    } else if (stride >= reach) {
      nest.levels.push_back({count, stride});
      nest.pieces *= count;
    } else {
      return {};
    }
    reach += (count - 1) * stride;
  }
  if (!nest.levels.empty()) footprint.area = area_of(bounds, std::move(nest));
  return footprint;
}

bool ascends(const Pattern& lattice) {
  std::uint64_t reach = lattice.run_bytes;
  for (const auto [count, stride] : lattice.dimensions) {
    if (std::cmp_less(stride, reach)) return false;
    reach += (count - 1) * static_cast<std::uint64_t>(stride);
  }
  return true;
}

std::optional<Footprint> of_strided(const Selection& view) {
  const Pattern& lattice = *view.pattern;
  const Dimension outermost = lattice.dimensions.back();
  const std::uint64_t step = lattice.size / outermost.count;
  if (view.range.begin % step == 0 && view.size() % step == 0) {
    Pattern part{.origin = lattice.origin +
                           view.range.begin / step * static_cast<std::uint64_t>(outermost.stride),
                 .run_bytes = lattice.run_bytes,
                 .dimensions = lattice.dimensions};
    part.dimensions.back().count = view.size() / step;
    return of_lattice(part);
  }
  std::optional<Footprint> footprint = ascends(lattice) ? of_lattice(lattice) : std::nullopt;
  if (footprint)
    footprint->area.bounds = {view.rows_at(0).begin, view.rows_at(view.size() - 1).begin + 1};
  return footprint;
}

/// In many virtual machines a load waits for the address of every store before it. So this loads
/// eight indices at a time, and has the registers to itself.
[[gnu::noinline]] void set_bytes(Address origin, std::span<const std::uint64_t> indices) {
  const auto set = [origin](auto... each) {
    ((*static_cast<char*>(pointer_to(origin + each)) = 1), ...);
  };
  for (; indices.size() >= 8; indices = indices.subspan(8))
    set(indices[0], indices[1], indices[2], indices[3], indices[4], indices[5], indices[6],
        indices[7]);
  std::ranges::for_each(indices, set);
}

/// Makes a bit of each byte of `eights`, which is 0 or 1. Returns how many are 1.
PEERLANE_WIDE std::uint64_t pack_bits(const std::uint64_t* eights, std::span<std::uint64_t> words) {
  std::uint64_t ones = 0;
  for (std::uint64_t& each : words) {
    std::uint64_t word = 0;
    for (unsigned j = 0; j < 8; ++j) word |= *eights++ * 0x0102040810204080 >> 56 << 8 * j;
    each = word;
    ones += static_cast<unsigned>(std::popcount(word));
  }
  return ones;
}

/// The `count` words from word `first` of a bitmap; none if an index comes twice.
std::vector<std::uint64_t> bits_of(std::span<const std::uint64_t> indices, std::uint64_t first,
                                   std::uint64_t count) {
  std::vector<std::uint64_t> words(count);
  if (count * 8 > indices.size()) {
    std::uint64_t twice = 0;
    for (const std::uint64_t index : indices) {
      const std::uint64_t bit = std::uint64_t{1} << index % 64;
      std::uint64_t& word = words[index / 64 - first];
      twice |= word & bit;
      word |= bit;
    }
    if (twice != 0) words.clear();
    return words;
  }
  // Where many share a word, each would wait for the one before; so each sets a byte, and a
  // multiplication then packs eight of those.
  std::vector<std::uint64_t> eights(count * 8);
  set_bytes(address_of(eights.data()) - first * 64, indices);
  if (pack_bits(eights.data(), words) < indices.size()) words.clear();
  return words;
}

/// Nothing unless the view is distinct whole blocks, whose bitmap is about as small as their list.
std::optional<Footprint> of_blocks(const Selection& view) {
  const Pattern& table = *view.pattern;
  const std::uint64_t block = table.run_bytes;
  if (!table.of_blocks || view.range.begin % block != 0 || view.size() % block != 0) return {};
  const auto indices =
      std::span(table.places).subspan(view.range.begin / block, view.size() / block);
  const std::uint64_t first = table.place_bounds.begin / 64;
  const std::uint64_t count = (table.place_bounds.end - 1) / 64 - first + 1;
  if (count > 4 * indices.size()) return {};

  std::vector<std::uint64_t> words = bits_of(indices, first, count);
  if (words.empty()) return {};
  std::uint64_t low = 0;
  std::uint64_t high = count - 1;
  while (words[low] == 0) ++low;
  while (words[high] == 0) --high;
  low = (first + low) * 64 + static_cast<unsigned>(std::countr_zero(words[low]));
  high = (first + high) * 64 + static_cast<unsigned>(std::bit_width(words[high]));
  return Footprint{
      area_of({table.origin + low * block, table.origin + high * block},
              Bitmap{table.origin + first * 64 * block, block, indices.size(), std::move(words)})};
}

}  // namespace

std::vector<Area> disjoint_areas(std::vector<std::vector<Extent>> sets) {
  const auto family = std::make_shared<const char>();
  std::vector<Area> areas;
  for (std::vector<Extent>& runs : sets) {
    const Extent bounds = runs.empty() ? Extent{} : Extent{runs.front().begin, runs.back().end};
    const std::uint64_t count = runs.size();
    areas.push_back(count <= 1 ? Area{bounds}
                               : area_of(bounds, SortedRuns{count, std::move(runs), family}));
  }
  return areas;
}

Footprint footprint_of(const Selection& view, std::uint64_t piece_limit) {
  if (!view.pattern) return {{view.range}};
  if (view.size() == 0) return {};
  if (view.pattern->lattice) {
    if (auto footprint = of_strided({view.range, view.pattern->lattice}))
      return std::move(*footprint);
  }
  const bool is_listed = view.pattern->is_table();
  if (auto footprint = is_listed ? of_blocks(view) : of_strided(view)) return std::move(*footprint);

  if (!is_listed) check_pieces(view.runs(), piece_limit);
  std::vector<Extent> runs;
  runs.reserve(view.runs() + 2);
  view.for_each_run([&](Extent run) { runs.push_back(run); });
  Footprint footprint{{}, coalesce(runs)};
  const Extent bounds{runs.front().begin, runs.back().end};
  const std::uint64_t count = runs.size();
  footprint.area = count == 1 ? Area{bounds} : area_of(bounds, SortedRuns{count, std::move(runs)});
  return footprint;
}

}  // namespace peerlane
