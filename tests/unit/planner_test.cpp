#include "device/planner.hpp"

#include <numeric>
#include <random>
#include <set>

#include "kernels/copy_kernels.hpp"
#include "kernels/operands.hpp"
#include "tests/support/checks.hpp"
#include "views/footprint.hpp"
#include "views/layout.hpp"
#include "views/views.hpp"

namespace {

using namespace test;
using pl::Mover;
using pl::Selection;
using pl::device::Link;
using pl::device::plan_copy;

constexpr std::uint64_t limit = 1 << 22;
const Selection memory{{4096, std::uint64_t{1} << 40}};

Selection flat(std::uint64_t bytes, std::uint64_t offset = 0) { return memory.part(offset, bytes); }

Selection strided(const std::vector<std::uint64_t>& shape, const std::vector<std::int64_t>& strides,
                  std::uint64_t element, std::uint64_t origin = 0) {
  return pl::strided_view(memory, shape, strides, element, origin, limit);
}

Selection blocks(std::uint64_t bytes, const std::vector<std::uint64_t>& indices) {
  return pl::blocks_view(memory, bytes, indices, limit);
}

Mover mover(const Selection& view, Link link, bool kernels = true) {
  const Mover out = plan_copy(flat(view.size()), view, link, kernels).mover;
  CHECK(plan_copy(view, flat(view.size()), link, kernels).mover == out);
  return out;
}

TEST_CASE("neighbours merge") {
  CHECK_FALSE(strided({4, 1, 8}, {64, 7, 8}, 8).pattern);
  CHECK(strided({4, 2, 8}, {200, 100, 8}, 8).runs() == 8);
  CHECK(strided({4, 2, 8}, {200, 100, 8}, 8).pattern->dimensions.size() == 1);

  std::vector<std::uint64_t> indices(65536);
  std::iota(indices.begin(), indices.end(), 5);
  CHECK(blocks(16 * kib, indices).range == flat(1024 * mib, 80 * kib).range);
  std::rotate(indices.begin(), indices.begin() + 100, indices.end());
  CHECK(blocks(16 * kib, indices).runs() == 2);
  CHECK(mover(blocks(64, {9, 7, 5}), Link::local, false) == Mover::batch);
  CHECK(mover(blocks(64, {5, 7, 9}), Link::local, false) == Mover::copy_2d);
}

TEST_CASE("each pair of layouts gets its mover") {
  const Selection narrow = strided({1 << 20}, {32}, 16);
  const Selection wide = strided({1024}, {8192}, 4096);
  const Selection planes = strided({8, 100}, {1 << 20, 8192}, 4096);
  const Selection large = blocks(4 * mib, {3, 9, 1});
  for (const Link link : {Link::local, Link::peer, Link::bus}) {
    const bool local = link == Link::local;
    CHECK(mover(flat(mib), link) == Mover::copy);
    CHECK(mover(narrow, link) == Mover::kernel);
    CHECK(mover(narrow, link, false) == Mover::copy_2d);
    CHECK(mover(wide, link) == (local ? Mover::kernel : Mover::copy_2d));
    CHECK(mover(planes, link) == (local ? Mover::kernel : Mover::copy_3d));
    CHECK(mover(large, link) == (local ? Mover::kernel : Mover::batch));
    CHECK(mover(strided({1024}, {8192}, 4096, 1), link) == Mover::copy_2d);
    CHECK(mover(strided({1024}, {0}, 4096), link) == Mover::kernel);
  }
  CHECK(plan_copy(wide, strided({2048}, {4096}, 2048), Link::peer, false).calls == 1024);
  CHECK(plan_copy(flat(4 * mib), strided({1024, 1024}, {4, 4096}, 4), Link::local, false).calls ==
        1024);
  CHECK(plan_copy(narrow, flat(narrow.size()), Link::local, false).wants_kernel);
  CHECK_FALSE(plan_copy(wide, flat(wide.size()), Link::peer, false).wants_kernel);
}

TEST_CASE("only small copies of few runs share a kernel") {
  const auto shared = [](const Selection& view, Link link, bool kernels = true) {
    return plan_copy(view, flat(view.size()), link, kernels).shared_runs;
  };
  CHECK(shared(flat(mib), Link::local) == 1);
  CHECK(shared(flat(mib + 1), Link::local) == 0);
  CHECK(shared(flat(64 * kib), Link::peer) == 1);
  CHECK(shared(flat(65 * kib), Link::peer) == 0);
  CHECK(shared(flat(8), Link::bus) == 0);
  CHECK(shared(flat(8), Link::local, false) == 0);
  CHECK(shared(flat(0), Link::local) == 0);
  CHECK(shared(strided({16}, {-100}, 8, 2000), Link::local) == 16);
  CHECK(shared(strided({17}, {-100}, 8, 2000), Link::local) == 0);
}

TEST_CASE("the access is the widest that every run is aligned for") {
  using pl::kernels::word_of;
  CHECK(word_of(blocks(4096, {1, 9, 4})) == 16);
  CHECK(word_of(blocks(4096, {1, 9, 4}).part(8, 4096)) == 8);
  CHECK(word_of(strided({9}, {-36}, 16, 1024)) == 4);
  CHECK(word_of(strided({9}, {32}, 6)) == 2);
  CHECK(word_of(strided({9}, {32}, 16, 1)) == 1);
}

TEST_CASE("boxes pair each byte with its partner, and footprints hold just the bytes named") {
  std::mt19937_64 random(1);
  for (int round = 0; round < scaled(20'000); ++round) {
    std::array<Selection, 2> views;
    std::array<std::vector<pl::Address>, 2> places;
    for (std::size_t side = 0; side < 2; ++side) {
      const std::vector<std::uint64_t> shape{1 + random() % 4, 1 + random() % 4, 1 + random() % 4};
      std::vector<std::int64_t> strides{128, 16, 4};
      for (std::int64_t& stride : strides)
        stride *= random() % 3 == 0 ? static_cast<std::int64_t>(random() % 6) - 2 : 1;
      if (random() % 4 == 0) std::swap(strides[0], strides[2]);
      const std::uint64_t element = 1U << random() % 3;
      views[side] = strided(shape, strides, element, 2000);
      for (std::uint64_t i = 0; i < views[side].size(); ++i) {
        pl::Address place = 4096 + 2000 + i % element;
        for (std::uint64_t d = 3, rest = i / element; d-- > 0; rest /= shape[d])
          place += rest % shape[d] * static_cast<std::uint64_t>(strides[d]);
        places[side].push_back(place);
      }
    }
    const std::uint64_t most = std::min(views[0].size(), views[1].size());
    const std::uint64_t skipped = random() % 2 * (random() % most);
    const Selection to = views[0].part(skipped, most - skipped);
    std::uint64_t next = skipped;
    pl::for_each_box(to, views[1].part(skipped, most - skipped), [&](const pl::Box& box) {
      box.for_each_row([&](pl::Address target, pl::Address source, std::uint64_t bytes) {
        for (std::uint64_t i = 0; i < bytes; ++i, ++next)
          REQUIRE((target + i == places[0].at(next) && source + i == places[1].at(next)));
      });
    });
    REQUIRE(next == most);

    const std::set<pl::Address> named(&places[0][skipped], places[0].data() + most);
    const pl::Footprint footprint = pl::footprint_of(to, limit);
    std::set<pl::Address> found;
    footprint.area.for_each_run([&](pl::Extent run) {
      for (; !run.empty(); ++run.begin) found.insert(run.begin);
    });
    REQUIRE((found == named));
    REQUIRE(footprint.named_twice.has_value() == (named.size() < to.size()));
  }
}

std::vector<pl::Extent> runs_of(const pl::Area& area) {
  std::vector<pl::Extent> runs;
  area.for_each_run([&](pl::Extent run) { runs.push_back(run); });
  pl::coalesce(runs);
  return runs;
}

TEST_CASE("a long list of blocks that is only read has the bytes that it lists") {
  constexpr std::uint64_t block = 8;
  std::mt19937_64 random(1);
  for (int round = 0; round < 60; ++round) {
    // Sparse, dense, and all of a stretch; some with a block twice, and some cut within a block.
    const std::uint64_t count = 1100 + random() % 100;
    std::vector<std::uint64_t> indices(std::array{count, 3 * count, 400 * count}[round % 3]);
    std::iota(indices.begin(), indices.end(), random() % 5000);
    std::ranges::shuffle(indices, random);
    const std::vector others(indices.end() - 1050, indices.end());
    indices.resize(count);
    if (round % 4 == 0) indices[7] = indices[900];
    const Selection pool{{4096, 4096 + block * 500'000}};
    const std::uint64_t cut = round % 5 == 0 ? 3 : 0;
    const Selection view =
        pl::blocks_view(pool, block, indices, count).part(cut, count * block - 2 * cut);

    std::vector<pl::Extent> listed;
    view.for_each_run([&](pl::Extent run) { listed.push_back(run); });
    pl::coalesce(listed);
    const pl::Area read = pl::detail::Layout(view, nullptr).area_to_read(count);
    CHECK(pool.range.contains(read.bounds));
    const pl::Area written =
        pl::footprint_of(pl::blocks_view(pool, block, others, count), count).area;
    CHECK(pl::overlap(written, read) == (round % 3 == 0));
    CHECK(pl::overlap(read, written) == (round % 3 == 0));
    CHECK((runs_of(read) == listed));
  }
}

TEST_CASE("a table is narrow only if each of its indices has 32 bits") {
  const auto is_narrow = [](std::uint64_t last) {
    return pl::kernels::is_narrow(
        *pl::blocks_view({{0, std::uint64_t{1} << 40}}, 1, {5, 0, last}, 3).pattern);
  };
  CHECK(is_narrow(0xffff'ffff));
  CHECK_FALSE(is_narrow(0x1'0000'0000));
}

}  // namespace
