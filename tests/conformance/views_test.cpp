// Views, batches, and reads into the caller's memory.
#include <numeric>
#include <random>

#include "tests/support/rig.hpp"

namespace {

using namespace test;

std::vector<unsigned> counting(std::size_t count) {
  std::vector<unsigned> values(count);
  std::iota(values.begin(), values.end(), 0U);
  return values;
}

TEST_CASE_FIXTURE(Pair,
                  "a transpose and some columns arrive by index, with their neighbours intact") {
  for (const pl::TransferOptions& route : routes()) {
    const pl::Buffer x = upload(a, counting(128));
    std::vector expected(128, 777U);
    const pl::Buffer y = upload(b, expected);
    rt.copy(x.strided({4, 4}, {4, 16}, 4), y.strided({4, 4}, {20, 4}, 4), route);
    rt.copy(x.strided({8, 3}, {64, 4}, 4, 8), y.strided({8, 3}, {4, 40}, 4, 200), route);
    for (unsigned i = 0; i < 16; ++i) expected[i / 4 * 5 + i % 4] = i % 4 * 4 + i / 4;
    for (unsigned i = 0; i < 24; ++i) expected[50 + i / 3 + i % 3 * 10] = i / 3 * 16 + 2 + i % 3;
    CHECK(download<unsigned>(y) == expected);
  }
}

TEST_CASE_FIXTURE(Pair, "adjacent blocks merge, and shuffled ones cost one kernel") {
  constexpr std::uint64_t count = 65536;
  const std::uint64_t words = a.info().memory_bytes >> 35 != 0 && a.info().name != "host"
                                  ? 4096
                                  : 32;  // 1 GiB on a real GPU.
  const pl::Buffer x = a.allocate(count * words * 4);
  const pl::Buffer y = b.allocate(x.size());
  const pl::Buffer wrong = upload(b, std::vector{0U});
  const pl::Shape shape{.grid = words / 32, .block = 256};
  a.launch(compile(a, "number"), shape, pl::out(x), 0U, count * words);
  std::vector<unsigned> indices = counting(count);
  for (const int form : {0, 1, 2}) {
    if (form == 2) std::shuffle(indices.begin(), indices.end(), std::mt19937(1));
    const auto view = [&](const pl::Buffer& all) {
      return form == 0 ? all.blocks(all.size(), {0}) : all.blocks(words * 4, indices);
    };
    b.fill(y, ~0U);
    CHECK(view(x).contiguous() == (form < 2));
    CHECK(rt.copy(view(x), view(y)).get().mover ==
          (form < 2 ? pl::Mover::copy : pl::Mover::kernel));
    b.launch(compile(b, "verify"), shape, pl::in(y), 0U, count * words, wrong);
  }
  CHECK(download<unsigned>(wrong)[0] == 0);
}

TEST_CASE_FIXTURE(
    Pair, "some pages of a pool leave while others are awaited, and a view is uploaded once") {
  const Data data = noise(200 * 64, 1);
  const pl::Buffer pool = upload(a, data);
  std::vector<unsigned> indices = counting(200);
  std::shuffle(indices.begin(), indices.end(), std::mt19937(1));
  const pl::Buffer incoming = pool.blocks(64, std::span(indices).first(100));
  const pl::Buffer outgoing = pool.blocks(64, std::span(indices).last(100));
  const pl::Transfer got = a.receive(1, incoming);
  const pl::Buffer y = b.allocate(outgoing.size());
  for (int i = 0; i < 3; ++i) REQUIRE(rt.copy(outgoing, y).wait_for(test_timeout));
  CHECK(rt.stats().view_uploads == (a.info().name == "host" ? 0 : 1));
  CHECK(holds(y.slice(64, 64), std::span(data).subspan(indices[101] * 64, 64)));

  const auto shared_page = a.read(pool.blocks(64, std::span(indices).last(101)));
  CHECK_FALSE(shared_page.wait_for(a_while));
  got.cancel();
  CHECK_FAILS(shared_page.get(), dependency_failed, "cancelled");
  CHECK_NOTHROW(a.read(outgoing).get());
  a.fill(incoming, 0U);
  CHECK_NOTHROW(a.read(pool).get());
}

TEST_CASE_FIXTURE(Pair, "a long list of blocks is read before a later write to one of them") {
  // No multiple of what a warp moves, and the send begins and ends within a block.
  constexpr std::uint64_t block = 2064;
  const Data data = noise(1200 * block, 1);
  const pl::Buffer pool = upload(a, data);
  std::vector<unsigned> indices = counting(1200);
  std::shuffle(indices.begin(), indices.end(), std::mt19937(1));
  const unsigned left_out = indices.back();
  indices.resize(1100);
  indices[7] = indices[900];
  Data expected;
  for (const unsigned index : indices)
    expected.insert(expected.end(), &data[index * block], &data[index * block] + block);
  const std::uint64_t size = expected.size() - 64;

  a.send(1, pool.blocks(block, indices).slice(48, size));
  CHECK(a.fill(pool.slice(left_out * block, block), 0U).wait_for(test_timeout));
  const auto overwritten = a.fill(pool.slice(indices[500] * block, block), 0U);
  CHECK_FALSE(overwritten.wait_for(a_while));
  const pl::Buffer rows = b.allocate(2 * size).strided({size / 16}, {32}, 16);
  b.receive(1, rows);
  overwritten.get();
  CHECK(holds(rows, std::span(expected).subspan(48, size)));
}

TEST_CASE_FIXTURE(Pair, "a concat keeps each allocation alive, for its queued work too") {
  std::vector<pl::Buffer> parts;
  for (std::uint8_t i = 0; i < 20; ++i) parts.push_back(upload(a, repeated(256, i)));
  pl::Buffer all = pl::concat(parts);
  CHECK_FALSE(all.contiguous());
  CHECK(all.slice(512, 256).address() == parts[2].address());
  CHECK(pl::concat({parts[1].slice(0, 100), parts[0].slice(0, 0), parts[1].slice(100, 9)})
            .contiguous());
  parts.clear();
  const pl::Transfer sent = a.send(1, all);
  all = {};
  for (int i = 0; i < 20; ++i) parts.push_back(upload(a, repeated(256, 99)));
  const pl::Buffer y = b.allocate(20 * 256);
  b.receive(1, y);
  const Data found = download(y);
  for (std::size_t i = 0; i < found.size(); i += 255)
    CHECK(found[i] == static_cast<std::byte>(i / 256));
  sent.get();
  CHECK(a.memory_usage().device.allocations == 20);
}

TEST_CASE_FIXTURE(
    Pair, "a slice of a concat keeps only its own allocations, and is contiguous within one") {
  std::vector<pl::Buffer> parts;
  for (std::uint8_t i = 0; i < 40; ++i) parts.push_back(upload(a, repeated((1U + i % 2) * kib, i)));
  a.sync();
  CHECK(pl::concat(parts).slice(kib, 2 * kib).contiguous());
  const pl::Buffer two = pl::concat(std::exchange(parts, {})).slice(4 * kib - 1, 2);
  CHECK(a.memory_usage().device.allocations == 2);
  CHECK(download<std::uint8_t>(two) == std::vector<std::uint8_t>{2, 3});
}

TEST_CASE("under a limit on multiprocessors, no copy waits for an unrelated kernel") {
  const Pair pair({.copy_sms = 1});
  Latch latch(pair.a);
  const auto rows = [&] { return pair.a.allocate(4 * kib).strided({100}, {32}, 8); };
  const std::array views{rows(), rows(), rows()};
  latch.stall(pair.a.allocate(4));
  pair.a.fill(views[0], 0U);
  CHECK(pair.rt.copy(views[1], views[2]).wait_for(test_timeout));
}

TEST_CASE_FIXTURE(Pair, "large views are packed in chunks, and pinned ones move too") {
  const Data data = noise(9 * mib, 1);
  const pl::Buffer view =
      a.allocate(2 * data.size()).strided({data.size() / 64}, {-128}, 64, 2 * data.size() - 128);
  a.write(view, data);
  CHECK(holds(view, data));
  const pl::Buffer pinned =
      a.allocate(400 * kib, {.pinned = true}).strided({100 * kib / 32}, {128}, 32);
  rt.copy(view.slice(0, pinned.size()), pinned);
  rt.copy(pinned, view.slice(mib, pinned.size()));
  CHECK(holds(view.slice(mib, pinned.size()), std::span(data).first(pinned.size())));
}

TEST_CASE("without kernels, the report names the driver's mover and says why") {
  const Pair pair({.view_pieces = 100, .copy_sms = 0});
  const pl::Buffer x = upload(pair.a, counting(4096));
  const pl::Buffer y = pair.a.allocate(x.size());
  const auto copy = [&](const pl::Buffer& view, pl::Mover mover, unsigned last) {
    const pl::Report report = pair.rt.copy(view, y.slice(0, view.size())).get();
    CHECK(report.mover == mover);
    CHECK(report.reason.find("copy_sms is 0") != std::string::npos);
    CHECK(download<unsigned>(y.slice(view.size() - 4, 4))[0] == last);
  };
  copy(x.strided({200}, {16}, 4), pl::Mover::copy_2d, 796);
  copy(x.strided({5, 20}, {640, 16}, 4), pl::Mover::copy_3d, 716);
  copy(x.blocks(4, {9, 2, 30}), pl::Mover::batch, 30);
  const pl::Buffer reversed = x.strided({200}, {-4}, 4, 800);
  CHECK_FAILS(pair.rt.copy(reversed, y.slice(0, 800)).get(), resource_limit, "200", "view_pieces");
  CHECK_FAILS(pair.a.read(reversed), resource_limit, "200", "view_pieces");
}

TEST_CASE("a pitched view crosses the chunks of staging, between two layouts") {
  const Pair pair({.pinned_pool_bytes = 0, .staging_bytes = 8 * kib});
  const Data data = noise(300 * 70, 1);
  const pl::Buffer x = pair.a.allocate(300 * 100).strided({300, 70}, {100, 1}, 1);
  const pl::Buffer y = pair.b.allocate(21 * 1024).strided({21}, {-1024}, 1000, 20 * 1024);
  pair.a.write(x, data);
  pair.rt.copy(x, y, {.route = pl::Route::staged});
  CHECK(holds(y, data));
}

TEST_CASE_FIXTURE(Pair, "columns of one matrix neither wait for each other nor share marks") {
  const pl::Buffer matrix = upload(a, std::vector{1U, 2U, 3U, 4U, 5U, 6U});
  const auto column = [&](std::uint64_t index) { return matrix.strided({2}, {12}, 4, 4 * index); };
  const pl::Transfer got = a.receive(1, column(1));
  CHECK(a.launch(compile(a, "number"), {}, pl::out(matrix, column(0)), 8U, std::size_t{1})
            .wait_for(test_timeout));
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
  CHECK_FAILS(pair.a.read(x.strided({5, 5}, {6, 4}, 1)), resource_limit, "25", "view_pieces");
  CHECK_FAILS(x.blocks(1, counting(11)), resource_limit, "blocks", "11", "10");
  CHECK_FAILS(pl::concat(std::vector(11, x)), resource_limit, "concat", "11", "10");
  CHECK_FAILS(x.blocks(30, {0, 3}), invalid_argument, "index 1 is 3", "3 blocks of 30");
  CHECK_FAILS(x.blocks(1, std::vector{-1}), invalid_argument, "is -1");
  CHECK_FAILS(x.blocks(0, {0}), invalid_argument, "0 bytes");
  CHECK_FAILS(pair.a.receive(1, x.blocks(10, {4, 7, 4})), invalid_argument, "byte 40", "twice");
  CHECK_FAILS(pl::concat({}), invalid_argument, "no views");
  CHECK_FAILS(pl::concat({x, pair.b.allocate(1)}), invalid_argument, "device 1");
  CHECK_FAILS(pl::concat({x, {}}), invalid_argument, "empty");
  CHECK((x.blocks(200, {}).size() == 0 && pl::concat({x.slice(0, 0), x.slice(5, 0)}).size() == 0));
  CHECK_FAILS(pair.a.read(std::vector(4, x.strided({(1UL << 56) - 1}, {0}, 64))), invalid_argument,
              "overflows");
  const pl::Buffer view = x.strided({2}, {8}, 4);
  CHECK_FAILS(view.strided({2}, {8}, 1), invalid_argument, "to 9 of a buffer of 8");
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
