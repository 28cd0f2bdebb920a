// Strided views, batches, and reads into the caller's memory.
#include <random>
#include <set>

#include "tests/support/rig.hpp"

namespace {

using namespace test;

/// A random slice of a random view, and the place in the parent of each of its bytes.
struct RandomView {
  RandomView(const pl::Buffer& parent, std::mt19937_64& random) {
    const std::uint64_t element = 1 + random() % 5;
    const std::uint64_t origin = parent.size() / 2;
    std::vector<std::uint64_t> shape(random() % 5);
    std::vector<std::int64_t> strides(shape.size());
    for (std::uint64_t i = 0; i < element; ++i) places.push_back(origin + i);
    std::uint64_t dense = element;
    for (std::size_t d = shape.size(); d-- > 0;) {
      shape[d] = 1 + random() % 5;
      strides[d] = static_cast<std::int64_t>(random() % 3 == 0 ? random() % 601 - 300
                                                               : dense + random() % 2 * 7);
      dense = static_cast<std::uint64_t>(std::abs(strides[d])) * shape[d] % 1000;
      const std::size_t inner = places.size();
      for (std::size_t i = inner; i < inner * shape[d]; ++i)
        places.push_back(places[i - inner] + static_cast<std::uint64_t>(strides[d]));
    }
    const std::uint64_t skipped = random() % 2 * (random() % places.size());
    const std::uint64_t size =
        places.size() - skipped - random() % 2 * (random() % (places.size() - skipped));
    view = parent.strided(shape, strides, element, origin).slice(skipped, size);
    places.erase(places.begin(), places.begin() + static_cast<long>(skipped));
    places.resize(size);
  }

  pl::Buffer view;
  std::vector<std::uint64_t> places;
};

TEST_CASE("random views are read, written, filled and transferred as a loop over bytes says") {
  const Pair pair({.staging_bytes = 4096});
  std::mt19937_64 random(1);
  Data expected = noise(40 * kib, 1);
  const pl::Buffer x = upload(pair.a, expected);
  for (std::uint64_t round = 0; round < static_cast<std::uint64_t>(scaled(200)); ++round) {
    const RandomView one(x, random);
    Data seen;
    for (const std::uint64_t place : one.places) seen.push_back(expected[place]);
    const pl::Buffer packed = pair.b.allocate(seen.size());
    pair.rt.copy(one.view, packed);
    REQUIRE(holds(one.view, seen));
    REQUIRE(holds(packed, seen));
    REQUIRE(one.view.address() == static_cast<char*>(x.address()) + one.places[0]);

    const Data data = round % 3 == 0 ? repeated(seen.size(), 0x5a) : noise(seen.size(), round);
    if (std::set(one.places.begin(), one.places.end()).size() < seen.size()) {
      CHECK_FAILS(pair.a.write(one.view, data), invalid_argument, "twice");
      CHECK_FAILS(pair.a.receive(1, one.view), invalid_argument, "twice");
      continue;
    }
    if (round % 3 == 0) pair.a.fill(one.view, std::uint8_t{0x5a});
    if (round % 3 == 1) pair.a.write(one.view, data);
    if (round % 3 == 2) pair.rt.copy(upload(pair.b, data), one.view);
    for (std::size_t i = 0; i < data.size(); ++i) expected[one.places[i]] = data[i];
    REQUIRE(holds(x, expected));
  }
}

TEST_CASE("a pitched view crosses the chunks of staging, between two layouts") {
  const Pair pair({.pinned_pool_bytes = 0, .staging_bytes = 8 * kib});
  const Data data = noise(300 * 70, 1);
  const pl::Buffer x = pair.a.allocate(300 * 100).strided({300, 70}, {100, 1}, 1);
  const pl::Buffer y = pair.b.allocate(21 * 1024).strided({21}, {-1024}, 1000, 20 * 1024);
  pair.a.write(x, data);
  CHECK(pair.rt.copy(x, y).get().reason.find("strided") != std::string::npos);
  CHECK(holds(y, data));
}

TEST_CASE_FIXTURE(Pair, "columns of one matrix neither wait for each other nor share marks") {
  const pl::Buffer matrix = upload(a, std::vector{1U, 2U, 3U, 4U, 5U, 6U});
  const auto column = [&](std::uint64_t index) { return matrix.strided({2}, {12}, 4, 4 * index); };
  const pl::Transfer got = a.receive(1, column(1));
  CHECK(a.launch(compile(a, "number"), {}, pl::out(matrix, column(0)), 8U, std::size_t{1})
            .wait_for(patience));
  rt.copy(column(0), column(2));
  CHECK(download<unsigned>(column(2)) == std::vector{8U, 4U});
  got.cancel();
  CHECK_FAILS(a.read(matrix.slice(16, 4)).get(), dependency_failed);
  column(1).clear_failure();
  CHECK(download<unsigned>(matrix) == std::vector{8U, 2U, 8U, 4U, 5U, 4U});
  CHECK_FAILS(rt.copy(column(0), matrix.slice(12, 8)).get(), invalid_argument, "cycle");
}

TEST_CASE("views that cannot be are refused with the numbers") {
  const Pair pair({.view_pieces = 10});
  const pl::Buffer x = pair.a.allocate(100);
  CHECK_FAILS(x.strided({11}, {10}, 1), invalid_argument, "strided", "101", "100");
  CHECK_FAILS(x.strided({2}, {-10}, 1, 9), invalid_argument, "-1");
  CHECK_FAILS(x.strided({2, 2}, {1}, 1), invalid_argument, "2 sizes, 1 strides");
  CHECK_FAILS(x.strided({2}, {1}, 0), invalid_argument);
  CHECK_FAILS(x.strided({5}, {1L << 62}, 1), invalid_argument, "overflows");
  CHECK_FAILS(x.strided({1UL << 40, 1UL << 40}, {0, 0}, 1), invalid_argument, "overflows");
  CHECK_FAILS(x.strided({1}, {1}, 1, ~0UL), invalid_argument);
  CHECK_FAILS(pair.a.read(x.strided({1UL << 40}, {0}, 1)), resource_limit, "view_pieces");
  const pl::Buffer view = x.strided({2}, {8}, 4);
  CHECK_FAILS(view.strided({1}, {1}, 1), invalid_argument, "parent");
  CHECK_FAILS(pair.a.launch(compile(pair.a, "add"), {}, view, 1U, std::size_t{1}), invalid_argument,
              "in(parent, view)");
  CHECK((view.slice(4, 4).contiguous() && !view.slice(3, 2).contiguous()));
  CHECK(pair.a.read({x}).get().size() == 1);
  CHECK(x.strided({2, 1, 5}, {20, 77, 4}, 4, 8).contiguous());
}

TEST_CASE("a batch is one operation, in pinned memory or staged") {
  for (const std::uint64_t pinned : {mib, 0UL}) {
    const Pair pair({.pinned_pool_bytes = pinned});
    const pl::Device& a = pair.a;
    const pl::Buffer x = a.allocate(1000);
    const std::vector parts{x.slice(0, 7), x.strided({30, 3}, {20, 1}, 1, 100), x.slice(9, 0),
                            a.allocate(20 * kib)};
    const std::array data{noise(7, 1), noise(90, 2), Data{}, noise(20 * kib, 3)};
    a.write({{parts[0], data[0]}, {parts[1], data[1]}, {parts[2], data[2]}, {parts[3], data[3]}});
    CHECK_FAILS(a.write({{parts[0], noise(7, 9)}, {parts[1], data[0]}}), size_mismatch, "part 1",
                "7", "90");
    CHECK_FAILS(a.write({{parts[0], data[0]}, {x.slice(6, 7), data[0]}}), invalid_argument,
                "twice");
    const std::vector<pl::Bytes> found = a.read(parts).get();
    for (std::size_t i = 0; i < parts.size(); ++i) CHECK(equal(found.at(i), data[i]));
    CHECK(pair.rt.stats().succeeded == 2);
    CHECK(a.read(std::vector<pl::Buffer>()).get().empty());
    a.receive(1, x.slice(120, 1)).cancel();
    CHECK_FAILS(a.read(parts).get(), dependency_failed);
  }
}

TEST_CASE_FIXTURE(Pair, "a read lands in the caller's memory, and a large write is whole") {
  const Data data = noise(21 * mib + 3, 1);
  const pl::Buffer x = upload(a, data);
  Data found(data.size());
  const pl::Future<void> read = a.read_into(x, found);
  a.fill(x, std::uint8_t{0});
  read.get();
  CHECK(equal({{std::shared_ptr<void>(), found.data()}, found.size()}, data));
  CHECK_FAILS(a.read_into(x.slice(0, 5), found), size_mismatch, "read_into");
}

}  // namespace
