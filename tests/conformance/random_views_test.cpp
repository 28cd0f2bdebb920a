// Random pairs of views against a loop over bytes. PEERLANE_TEST_SEED picks them.
#include <numeric>
#include <random>
#include <set>

#include "tests/support/rig.hpp"

namespace {

using namespace test;

/// A view, and for each of its bytes the place in its `Side`.
struct View {
  [[nodiscard]] View slice(std::uint64_t offset, std::uint64_t size) const {
    return {buffer.slice(offset, size), {places.data() + offset, places.data() + offset + size}};
  }

  pl::Buffer buffer;
  std::vector<std::uint64_t> places;
};

/// Two allocations of a device, and what they should hold.
class Side {
 public:
  static constexpr std::uint64_t half = 96 * kib;

  Side(const pl::Device& device, std::mt19937_64& random)
      : expected_(noise(2 * half, random())), random_(random) {
    for (std::uint64_t i = 0; i < 2; ++i) {
      roots_[i] = {upload(device, std::span(expected_).subspan(i * half, half)),
                   std::vector<std::uint64_t>(half)};
      std::iota(roots_[i].places.begin(), roots_[i].places.end(), i * half);
    }
  }

  /// Views of views, in multiples of `grain` bytes.
  View view(std::uint64_t grain, int depth = 2) {
    if (depth == 0) return roots_[below(2)];
    const View parent = view(grain, below(3) == 0 ? depth - 1 : 0);
    const std::uint64_t grains = parent.places.size() / grain;
    switch (below(6)) {
      case 0:
      case 1: return strided(parent, grain);
      case 2:
      case 3: return blocks(parent, grain);
      case 4: {
        const std::uint64_t skipped = below(grains);
        return parent.slice(skipped * grain, (1 + below(grains - skipped)) * grain);
      }
      default: return concat(grain);
    }
  }

  [[nodiscard]] Data at(const View& view) const {
    Data bytes;
    for (const std::uint64_t place : view.places) bytes.push_back(expected_[place]);
    return bytes;
  }

  void expect(const View& view, const Data& bytes) {
    for (std::size_t i = 0; i < bytes.size(); ++i) expected_[view.places[i]] = bytes[i];
  }

  [[nodiscard]] bool is_right() const {
    return holds(roots_[0].buffer, std::span(expected_).first(half)) &&
           holds(roots_[1].buffer, std::span(expected_).last(half));
  }

 private:
  std::uint64_t below(std::uint64_t limit) { return random_() % limit; }

  View strided(const View& parent, std::uint64_t grain) {
    const std::uint64_t element =
        grain * std::min(1 + below(below(4) == 0 ? 80 : 4), parent.places.size() / grain);
    std::vector<std::int64_t> offsets(element);
    std::iota(offsets.begin(), offsets.end(), 0);
    std::vector<std::uint64_t> shape;
    std::vector<std::int64_t> strides;
    std::uint64_t reach = element;
    std::uint64_t origin = 0;
    for (const std::uint64_t rank = 1 + below(8); shape.size() < rank;) {
      const std::uint64_t step = below(12) == 0 ? below(4) * grain : reach + below(3) * grain;
      const std::uint64_t count = 1 + below(rank > 3 ? 3 : 20);
      if (reach + (count - 1) * step > parent.places.size() || offsets.size() * count > half) break;
      const bool descends = below(5) == 0;
      const auto at = static_cast<long>(below(5) == 0 ? below(shape.size() + 1) : 0);
      shape.insert(shape.begin() + at, count);
      strides.insert(strides.begin() + at, static_cast<std::int64_t>(descends ? 0 - step : step));
      reach += (count - 1) * step;
      origin += descends ? (count - 1) * step : 0;
      offsets.resize(offsets.size() * count);
    }
    origin += below((parent.places.size() - reach) / grain + 1) * grain;

    View view{parent.buffer.strided(shape, strides, element, origin), {}};
    for (std::uint64_t i = 0; i < offsets.size(); ++i) {
      std::uint64_t place = origin + i % element;
      for (std::uint64_t d = shape.size(), rest = i / element; d-- > 0; rest /= shape[d])
        place += rest % shape[d] * static_cast<std::uint64_t>(strides[d]);
      view.places.push_back(parent.places.at(place));
    }
    return view;
  }

  View blocks(const View& parent, std::uint64_t grain) {
    const std::uint64_t bytes = grain * std::min(1 + below(100), parent.places.size() / grain);
    std::vector<std::uint32_t> indices(parent.places.size() / bytes);
    std::iota(indices.begin(), indices.end(), 0);
    if (below(4) == 0) {
      std::rotate(indices.begin(), indices.begin() + static_cast<long>(below(indices.size())),
                  indices.end());
    } else {
      std::shuffle(indices.begin(), indices.end(), random_);
      indices.resize(1 + below(std::min<std::size_t>(indices.size(), 300)));
    }
    if (below(12) == 0) indices.push_back(indices[0]);
    View view{parent.buffer.blocks(bytes, indices), {}};
    for (const std::uint64_t index : indices)
      view.places.insert(view.places.end(), &parent.places[index * bytes],
                         parent.places.data() + (index + 1) * bytes);
    return view;
  }

  View concat(std::uint64_t grain) {
    View all;
    std::vector<pl::Buffer> parts;
    for (std::uint64_t i = 0, count = 1 + below(24); i < count; ++i) {
      const View shelf = roots_[below(2)].slice(i * 4 * kib, 4 * kib);
      const View part = below(4) == 0 ? strided(shelf, grain)
                                      : shelf.slice(0, (1 + below(4 * kib / grain)) * grain);
      parts.push_back(part.buffer);
      all.places.insert(all.places.end(), part.places.begin(), part.places.end());
    }
    all.buffer = pl::concat(parts);
    return all;
  }

  Data expected_;
  std::array<View, 2> roots_;
  std::mt19937_64& random_;
};

void run(const pl::Limits& limits, int rounds) {
  const char* const chosen = std::getenv("PEERLANE_TEST_SEED");
  const std::uint64_t seed = chosen != nullptr ? std::stoull(chosen) : 1;
  CAPTURE(seed);
  std::mt19937_64 random(seed + limits.copy_sms);
  const Pair pair(limits);
  Side source(pair.a, random);
  Side target(pair.b, random);
  const auto routes = pair.routes();
  for (int round = 0; round < scaled(rounds); ++round) {
    CAPTURE(round);
    const std::uint64_t grain = random() % 6 == 0 ? 2 * kib : 1U << random() % 5;
    View from = source.view(grain);
    View to = target.view(random() % 4 == 0 ? 1 : grain);
    REQUIRE(holds(from.buffer, source.at(from)));
    const std::uint64_t size = std::min(from.places.size(), to.places.size());
    from = from.slice(from.places.size() - size, size);
    to = to.slice(0, size);

    Data data = noise(size, random());
    if (std::set(to.places.begin(), to.places.end()).size() < size) {
      CHECK_FAILS(pair.b.write(to.buffer, data), invalid_argument, "twice");
      CHECK_FAILS(pair.b.receive(1, to.buffer), invalid_argument, "twice");
      CHECK_FAILS(pair.b.fill(to.buffer, 'x'), invalid_argument, "twice");
      continue;
    }
    if (const auto action = random() % 5; action == 0) {
      pair.b.write(to.buffer, data);
    } else if (action == 1) {
      const std::uint64_t period = std::gcd(size, 8U);
      for (std::uint64_t i = period; i < size; ++i) data[i] = data[i - period];
      pair.b.fill(to.buffer, std::span(data).first(period));
    } else {
      data = source.at(from);
      pair.b.receive(1, to.buffer);
      pair.a.send(1, from.buffer, routes[action % routes.size()]);
    }
    target.expect(to, data);
    if (random() % 3 == 0) REQUIRE(target.is_right());
  }
  CHECK((source.is_right() && target.is_right()));
}

TEST_CASE("random views move as a loop over bytes says") {
  SUBCASE("by kernels") { run({}, 250); }
  SUBCASE("on two multiprocessors, in small chunks") {
    run({.pinned_pool_bytes = 0, .staging_bytes = 16 * kib, .copy_sms = 2}, 60);
  }
  SUBCASE("by the driver's copies") { run({.copy_sms = 0}, 40); }
}

}  // namespace
