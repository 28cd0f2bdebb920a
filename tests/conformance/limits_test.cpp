// Promise 9: bounded.
#include <future>

#include <algorithm>
#include <random>

#include "tests/support/rig.hpp"

namespace {

using namespace test;

TEST_CASE("at the limit, with nothing draining, an operation fails and keeps its turn") {
  const Pair pair({.pending_operations = 2});
  const pl::Buffer x = pair.a.allocate(4);
  const pl::Buffer y = pair.b.allocate(12);
  pair.a.fill(x, 5U).get();
  const pl::TransferOptions bounded{.timeout = test_timeout};
  pair.b.receive(1, y.slice(0, 4));
  pair.b.receive(1, y.slice(4, 4));
  CHECK_FAILS(pair.b.receive(1, y.slice(8, 4), bounded).get(), resource_limit, "pending_operations",
              "2");
  CHECK_FAILS(pair.a.read(x).get(), resource_limit);

  pair.a.send(1, x).get();  // Its partner waits, so it is admitted.
  pair.a.send(1, x).get();
  CHECK_FAILS(pair.a.send(1, x).get(), resource_limit, "kept its turn");
  CHECK(download<unsigned>(y.slice(0, 8)) == std::vector{5U, 5U});
  CHECK_FAILS(pair.b.read(y).get(), dependency_failed, "resource_limit");
}

TEST_CASE("at the limit, with work draining, the caller is slowed") {
  const Pair pair({.pending_operations = 8});
  Latch latch(pair.a);
  const pl::Kernel add = compile(pair.a, "add");
  const pl::Buffer x = upload(pair.a, std::vector{0U});
  latch.stall(x);
  std::future<void> caller = std::async(std::launch::async, [&] {
    for (int i = 0; i < 500; ++i) pair.a.launch(add, {}, x, 1U, std::size_t{1});
  });
  // A client's launches wait in its socket, and all its later calls behind them.
  const auto watcher = pair.node ? std::optional(pair.node->connect()) : std::nullopt;
  const pl::Runtime& rt = watcher ? *watcher : pair.rt;
  CHECK(eventually([&] { return rt.stats().pending == 8; }));
  CHECK((caller.wait_for(a_while) == std::future_status::timeout || watcher));
  CHECK(rt.stats().pending == 8);
  latch.open();
  caller.get();
  CHECK(download<unsigned>(x) == std::vector{500U});
}

TEST_CASE("the bytes that queued writes hold are bounded") {
  const Pair pair({.pending_write_bytes = 100});
  const pl::Buffer y = pair.b.allocate(200);
  CHECK_NOTHROW(pair.b.write(y, noise(200, 1)).get());
  pair.b.send(1, y);
  const pl::Future<void> held = pair.b.write(y.slice(0, 60), noise(60, 2));
  CHECK_FAILS(pair.b.write(y.slice(60, 60), noise(60, 3)).get(), resource_limit,
              "pending_write_bytes");
  const pl::Buffer x = pair.a.allocate(200);
  pair.a.receive(1, x);
  CHECK(holds(x, noise(200, 1)));
  CHECK(holds(y.slice(0, 60), noise(60, 2)));
}

TEST_CASE("the conflicts among queued operations are bounded") {
  const Pair pair({.pending_conflicts = 100});
  const pl::Buffer pool = pair.b.allocate(30);
  for (std::uint64_t i = 0; i < 30; ++i)
    pair.b.receive(1, pool.slice(i, 1), {.timeout = test_timeout});
  for (int i = 0; i < 4; ++i) CHECK_FALSE(pair.b.read(pool).wait_for(0s));
  CHECK_FAILS(pair.b.read(pool).get(), resource_limit, "pending_conflicts");
}

TEST_CASE("cancelled receives of one buffer hold no conflicts and no place, in any order") {
  const Pair pair({.pending_operations = 302, .pending_conflicts = 302});
  const pl::Buffer y = pair.b.allocate(4);
  const pl::Transfer oldest = pair.b.receive(1000, y);
  for (int round = 0; round < 3; ++round) {
    std::vector<pl::Transfer> newer;
    for (std::uint64_t id = 0; id < 299; ++id) newer.push_back(pair.b.receive(2000 + id, y));
    if (round == 0) std::reverse(newer.begin(), newer.end());
    if (round == 1) std::shuffle(newer.begin(), newer.end(), std::mt19937(1));
    for (const pl::Transfer& each : newer) REQUIRE(each.cancel());
  }
  const auto filled = pair.b.fill(y, 5U);
  CHECK_FALSE(filled.wait_for(a_while));
  pair.a.send(1000, upload(pair.a, std::vector{1U}));
  CHECK(download<unsigned>(y)[0] == 5);
}

TEST_CASE("cancelled receives of ever shorter slices still lead later work to the oldest") {
  constexpr std::uint64_t count = 300;
  const Pair pair({.pending_conflicts = 2 * count});
  const pl::Buffer y = pair.b.allocate(count);
  const pl::Transfer oldest = pair.b.receive(0, y);
  std::vector<pl::Transfer> newer;
  for (std::uint64_t i = 1; i < count; ++i)
    newer.push_back(pair.b.receive(i, y.slice(0, count - i)));
  for (; !newer.empty(); newer.pop_back()) REQUIRE(newer.back().cancel());
  for (const std::uint64_t at : {count / 2, 0UL, count - 2})
    CHECK_FALSE(pair.b.fill(y.slice(at, 1), std::uint8_t{5}).wait_for(a_while));
  pair.a.send(0, upload(pair.a, repeated(count, 1)));
  CHECK(holds(y.slice(0, 1), repeated(1, 5)));
}

TEST_CASE("past the limit of failed turns, only new ids are refused") {
  const Pair pair({.failed_turns = 2});
  const pl::Buffer y = pair.b.allocate(4);
  for (int i = 0; i < 50; ++i) pair.b.receive(1, y).cancel();
  pair.b.receive(2, y).cancel();
  CHECK_FAILS(pair.b.receive(3, y), resource_limit, "forget");
  CHECK_FAILS(pair.a.send(1, pair.a.allocate(4)).get(), cancelled);
  CHECK_NOTHROW(pair.rt.copy(pair.a.allocate(4), y).get());
  CHECK(pair.rt.stats().failed_turns == 50);
  pair.rt.forget(1);
  CHECK_NOTHROW(pair.b.receive(3, y));
}

TEST_CASE("limits that leave no room are refused") {
  CHECK_FAILS(Pair({.pending_operations = 0}), invalid_argument, "pending_operations");
  CHECK_FAILS(Pair({.staging_bytes = 100}), invalid_argument, "staging_bytes", "4096");
}

TEST_CASE("staged transfers in both directions share the smallest staging memory") {
  const Pair pair({.staging_bytes = 4096});
  std::vector<pl::Buffer> targets;
  for (std::uint64_t i = 0; i < 8; ++i) {
    targets.push_back(pair.rt.device(i % 2).allocate(30'000));
    pair.rt.copy(upload(pair.rt.device(1 - i % 2), noise(30'000, i)), targets.back(),
                 {.route = pl::Route::staged});
  }
  for (std::uint64_t i = 0; i < 8; ++i) CHECK(holds(targets[i], noise(30'000, i)));
}

}  // namespace
