#include "scheduler/access_table.hpp"

#include <bitset>
#include <deque>
#include <list>
#include <random>
#include <set>

#include "tests/support/checks.hpp"
#include "views/footprint.hpp"
#include "views/views.hpp"

namespace {

using namespace peerlane::scheduler;

/// The table only passes operations along, so any distinct pointer will do.
Operation* name_of(const void* anything) {
  return static_cast<Operation*>(const_cast<void*>(anything));
}

TEST_CASE("two columns of a matrix do not conflict, and a row conflicts with both") {
  std::array<std::list<Access>, 3> views;
  AccessTable table;
  std::vector<Conflict> conflicts;
  const auto write = [&](std::list<Access>& view, pl::Extent extent) {
    Access& access = view.emplace_back();
    access.extent = extent;
    access.operation = name_of(&view);
    access.writes = true;
    table.add(access, conflicts);
  };
  for (pl::Address row = 0; row < 1000; ++row) write(views[0], {row * 64, row * 64 + 4});
  for (pl::Address row = 0; row < 1000; ++row) write(views[1], {row * 64 + 4, row * 64 + 8});
  CHECK(conflicts.empty());
  write(views[2], {640, 704});
  REQUIRE(conflicts.size() == 2);
  CHECK(conflicts[0].earlier == name_of(views.data()));
  CHECK(conflicts[1].earlier == name_of(&views[1]));

  for (auto& view : views) {
    for (Access& access : view) table.remove(access);
  }
  CHECK(table.empty());
}

/// Bytes below 256, as a view of some kind and as a set.
struct Bytes {
  explicit Bytes(std::mt19937& random, bool scattered) {
    const pl::Address begin = random() % 128;
    pl::Selection view{{begin, begin + 1 + random() % (1U << random() % 7)}};
    const pl::Selection all{{0, 256}};
    const auto kind = scattered ? random() % 5 : 0;
    if (kind == 1) {
      const std::array<std::uint64_t, 2> shape{1 + random() % 3, 2 + random() % 3};
      const std::array<std::int64_t, 2> strides{random() % 2 == 0 ? 64 : 12, 8};
      view = pl::strided_view(all, shape, strides, 1U << random() % 3,
                              begin % 2 == 0 ? begin % 32 * 2 : begin % 64, 99);
    } else if (kind == 2 || kind == 3) {
      std::vector<std::uint64_t> indices(2 + random() % 9);
      for (std::uint64_t& index : indices) index = random() % 32;
      view = pl::blocks_view(all, 8, indices, 99);
    }
    if (kind == 3 || (kind == 1 && random() % 4 == 0)) view = view.part(1, view.size() - 1);
    view.for_each_run([&](pl::Extent run) {
      for (pl::Address at = run.begin; at < run.end; ++at) set[at] = true;
    });
    area = pl::footprint_of(view, 99).area;
  }

  pl::Area area;
  std::bitset<256> set;
};

struct Live : Access {
  Live(const Bytes& bytes, bool is_read, bool is_written) : set(bytes.set) {
    extent = bytes.area.bounds;
    if (bytes.area.mask) make_extras().mask = bytes.area.mask;
    operation = name_of(this);
    reads = is_read;
    writes = is_written;
  }

  [[nodiscard]] bool conflicts_with(const Live& other) const {
    return (writes || other.writes) && (set & other.set).any();
  }

  std::bitset<256> set;
  std::bitset<256> last_word;  ///< Where a failure of it would leave a mark.
  std::set<Operation*> after;  ///< Directly or not.
};

/// As in the graph, an access goes only after all that it conflicts with. The table may leave out a
/// conflict that follows from others, but must be exact in whose result is read, and in the marks.
void check_against_bytes(bool scattered) {
  std::mt19937 random(1);
  const pl::Failure mark = pl::make_failure(pl::Errc::timeout, "t");
  std::list<Live> live;
  std::bitset<256> marked;
  AccessTable table;
  Bytes bytes(random, scattered);
  for (int round = 0; round < test::scaled(100'000); ++round) {
    if (random() % 4 != 0) bytes = Bytes(random, scattered);
    const bool flag = random() % 3 == 0;
    REQUIRE((table.find_mark(Live(bytes, true, false)) != nullptr) == (marked & bytes.set).any());
    const auto take_last_word = [&](bool marks) {
      marked = marks ? marked | bytes.set : marked & ~bytes.set;
      for (Live& each : live) each.last_word &= ~bytes.set;
    };

    if (random() % 10 == 0) {
      table.set_mark(bytes.area, flag ? mark : nullptr);
      take_last_word(flag);
    } else if (random() % 30 < live.size()) {
      auto chosen = std::next(live.begin(), static_cast<long>(random() % live.size()));
      if (flag) {
        table.mark_written(*chosen, mark);
        marked |= chosen->last_word;
      }
      if (!chosen->after.empty()) chosen = live.begin();
      table.remove(*chosen);
      for (Live& each : live) each.after.erase(chosen->operation);
      live.erase(chosen);
    } else {
      const bool writes = random() % 2 == 0;
      std::list<Live> newest;
      Live& access = newest.emplace_back(bytes, !writes || flag, writes);
      std::vector<Conflict> conflicts;
      table.add(access, conflicts);
      for (const Live& earlier : live) {
        bool reads_result = false;
        for (const Conflict& conflict : conflicts) {
          if (conflict.earlier != earlier.operation) continue;
          REQUIRE(access.conflicts_with(earlier));
          reads_result |= conflict.reads_result;
          access.after.insert(earlier.operation);
          access.after.insert(earlier.after.begin(), earlier.after.end());
        }
        REQUIRE(reads_result == (access.reads && (earlier.last_word & bytes.set).any()));
      }
      for (const Live& earlier : live)
        REQUIRE((access.after.contains(earlier.operation) || !access.conflicts_with(earlier)));
      if (writes) {
        take_last_word(false);
        access.last_word = bytes.set;
      }
      live.splice(live.end(), newest);
    }
  }
  for (Live& each : live) table.remove(each);
  table.forget({0, 256});
  CHECK(table.empty());
}

TEST_CASE("the table agrees with a reference that keeps each byte") {
  check_against_bytes(false);
  check_against_bytes(true);
}

TEST_CASE("columns of one matrix are never compared, and so never broken up") {
  constexpr std::uint64_t columns = 3000;
  const std::array<std::uint64_t, 2> shape{8, 2};
  const std::array<std::int64_t, 2> strides{16 * columns, 8};
  std::deque<Access> all(columns);
  AccessTable table;
  std::vector<Conflict> conflicts;
  for (std::uint64_t i = 0; i < columns; ++i) {
    const pl::Area area =
        pl::footprint_of(pl::strided_view({{777, 1 << 20}}, shape, strides, 4, 16 * i, 0), 0).area;
    all[i].extent = area.bounds;
    all[i].make_extras().mask = area.mask;
    all[i].writes = true;
    table.add(all[i], conflicts);
  }
  CHECK(conflicts.empty());
  CHECK(std::all_of(all.begin(), all.end(), [](const Access& access) {
    return access.extras->layer != nullptr && access.extras->layer->spent == 0;
  }));
}

TEST_CASE("columns of a billion rows are ordered and marked without listing their runs") {
  const auto column = [](std::uint64_t index) {
    std::mt19937 random(1);
    Bytes bytes(random, false);
    const std::uint64_t rows = 1 << 30;
    const std::int64_t pitch = 64;
    bytes.area =
        pl::footprint_of(
            pl::strided_view({{0, rows * 64}}, {&rows, 1}, {&pitch, 1}, 4, 4 * index, 0), 0)
            .area;
    return bytes;
  };
  AccessTable table;
  std::vector<Conflict> conflicts;
  Live left(column(0), false, true);
  Live right(column(1), false, true);
  Live again(column(1), true, false);
  for (Live* access : {&left, &right, &again}) table.add(*access, conflicts);
  REQUIRE(conflicts.size() == 1);
  CHECK((conflicts[0].earlier == right.operation && conflicts[0].reads_result));
  table.mark_written(left, pl::make_failure(pl::Errc::timeout, "t"));
  for (Live* access : {&left, &right, &again}) table.remove(*access);
  CHECK((table.find_mark(left) && !table.find_mark(right)));
  table.set_mark(column(0).area, {});
  CHECK(table.empty());
}

}  // namespace
