#include "runtime/access_table.hpp"

#include <list>
#include <random>
#include <set>

#include "tests/support/checks.hpp"

namespace {

using namespace peerlane::runtime;

/// The table only passes operations along, so any distinct pointer will do.
Operation* name_of(const void* anything) {
  return static_cast<Operation*>(const_cast<void*>(anything));
}

TEST_CASE("two columns of a matrix do not conflict, and a row conflicts with both") {
  std::array<std::list<Access>, 3> views;
  AccessTable table;
  std::vector<AccessTable::Conflict> conflicts;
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

/// The same, kept for each byte.
struct Reference {
  struct Byte {
    Access* writer = nullptr;
    bool follows_writer = false;
    bool marked = false;
  };

  std::span<Byte> at(pl::Extent extent) {
    return std::span(bytes).subspan(extent.begin, extent.size());
  }

  std::set<std::pair<Operation*, bool>> add(Access& access) {
    std::set<std::pair<Operation*, bool>> conflicts;
    for (Byte& byte : at(access.extent)) {
      if (byte.writer != nullptr)
        conflicts.emplace(byte.writer->operation, access.reads && byte.follows_writer);
      if (access.writes) byte = {&access, true, false};
    }
    if (!access.writes) readers.insert(&access);
    std::erase_if(readers, [&](const Access* reader) {
      if (!access.writes || !reader->extent.overlaps(access.extent)) return false;
      conflicts.emplace(reader->operation, false);
      return access.extent.contains(reader->extent);
    });
    return conflicts;
  }

  void remove(Access& access, bool failed) {
    readers.erase(&access);
    for (Byte& byte : bytes) {
      if (byte.writer == &access)
        byte = {nullptr, false, byte.marked || (failed && byte.follows_writer)};
    }
  }

  std::array<Byte, 200> bytes;
  std::set<Access*> readers;
};

TEST_CASE("the table agrees with a reference that keeps each byte") {
  std::mt19937 random(1);
  const pl::Failure mark = pl::make_failure(pl::Errc::timeout, "t");
  std::list<Access> live;
  AccessTable table;
  Reference reference;
  for (int round = 0; round < test::scaled(50'000); ++round) {
    const pl::Address begin = random() % 128;
    const pl::Extent extent{begin, begin + 1 + random() % (1U << random() % 7)};
    const auto bytes = reference.at(extent);
    const bool flag = random() % 3 == 0;
    REQUIRE((table.find_mark(extent) != nullptr) ==
            std::any_of(bytes.begin(), bytes.end(), [](auto byte) { return byte.marked; }));
    if (random() % 10 == 0) {
      table.set_mark(extent, flag ? mark : nullptr);
      for (auto& byte : bytes) byte = {byte.writer, false, flag};
    } else if (random() % 30 < live.size()) {
      const auto gone = std::next(live.begin(), static_cast<long>(random() % live.size()));
      if (flag) table.mark_written(*gone, mark);
      table.remove(*gone);
      reference.remove(*gone, flag);
      live.erase(gone);
    } else {
      Access& access = live.emplace_back();
      access.extent = extent;
      access.operation = name_of(&access);
      access.writes = random() % 2 == 0;
      access.reads = !access.writes || flag;
      std::vector<AccessTable::Conflict> conflicts;
      table.add(access, conflicts);
      std::set<std::pair<Operation*, bool>> found;
      for (const auto& [earlier, reads_result] : conflicts) found.emplace(earlier, reads_result);
      REQUIRE((found == reference.add(access)));
    }
  }
  table.forget({0, 200});
  CHECK(table.empty());
}

}  // namespace
