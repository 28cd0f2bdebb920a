// Promise 3: nothing hangs on a partner.
#include "tests/support/rig.hpp"

namespace {

using namespace test;

TEST_CASE_FIXTURE(Pair, "both devices receive first, then send") {
  const pl::Buffer into_a = a.allocate(mib);
  const pl::Buffer into_b = b.allocate(mib);
  a.receive(1, into_a);
  b.receive(2, into_b);
  a.send(2, upload(a, noise(mib, 1)));
  b.send(1, upload(b, noise(mib, 2)));
  CHECK(holds(into_a, noise(mib, 2)));
  CHECK(holds(into_b, noise(mib, 1)));
}

TEST_CASE_FIXTURE(Pair, "a new kernel compiles and runs beside an unpaired receive") {
  const pl::Buffer y = b.allocate(8);
  b.receive(1, y);
  const pl::Kernel number = compile(b, "number");
  b.launch(number, {}, pl::out(b.allocate(8)), 0U, std::size_t{2}).get();
  const pl::Buffer x = a.allocate(8);
  a.launch(number, {}, pl::out(x), 4U, std::size_t{2});
  a.send(1, x);
  CHECK(download<unsigned>(y) == std::vector{4U, 5U});
}

TEST_CASE_FIXTURE(Pair, "10,000 launches wait behind a receive whose partner needs this device") {
  const pl::Kernel add = compile(a, "add");
  const pl::Buffer x = a.allocate(4);
  const pl::Buffer relay = b.allocate(4);
  a.receive(1, x);
  for (int i = 0; i < 10'000; ++i) a.launch(add, {}, x, 1U, std::size_t{1});
  b.receive(2, relay);
  b.send(1, relay);
  a.send(2, upload(a, std::vector{5U}));
  CHECK(download<unsigned>(x) == std::vector{10'005U});
}

TEST_CASE_FIXTURE(Pair, "a long queue behind a running kernel does not block the server") {
  Latch latch(a);
  const pl::Kernel add = compile(a, "add");
  const pl::Buffer x = upload(a, std::vector{0U});
  const pl::Buffer other = upload(a, noise(64, 1));
  latch.stall(x);
  const pl::Future<void> first = a.launch(add, {}, x, 1U, std::size_t{1});
  std::vector<pl::Future<void>> kept;  // A launch whose future is kept gets a fence of its own.
  bool keep = false;
  SUBCASE("futures dropped") {}
  SUBCASE("futures kept") { keep = true; }
  for (int i = 1; i < 3000; ++i) {
    const pl::Future<void> launched = a.launch(add, {}, x, 1U, std::size_t{1});
    if (keep) kept.push_back(launched);
  }
  CHECK_FALSE(first.wait_for(a_while));
  CHECK(a.read(other).wait_for(test_timeout));
  latch.open();
  CHECK(download<unsigned>(x) == std::vector{3000U});
}

TEST_CASE_FIXTURE(Pair, "a pair that would wait for itself fails, naming the cycle") {
  const pl::Buffer x = upload(a, std::vector{1U});
  const pl::Buffer y = upload(b, std::vector{2U});
  const pl::Transfer first = a.send(1, x);
  const pl::Transfer second = b.send(2, y);
  const pl::Transfer third = a.receive(2, x);
  const pl::Transfer fourth = b.receive(1, y);
  CHECK_FAILS(first.get(), invalid_argument, "cycle", "send 1", "send 2", "receive 1", "receive 2");
  CHECK_FAILS(fourth.get(), invalid_argument, "cycle");
  second.get();
  third.get();
  CHECK(download<unsigned>(x) == std::vector{2U});
}

TEST_CASE_FIXTURE(Pair, "a cycle through a thousand kernels is found, and named briefly") {
  const pl::Kernel add = compile(a, "add");
  const pl::Buffer x = a.allocate(4);
  const pl::Buffer y = a.allocate(4);
  const pl::Transfer got = a.receive(1, x);
  for (int i = 0; i < 1000; ++i) a.launch(add, {}, x, 1U, std::size_t{1});
  rt.copy(x, y);
  a.send(1, y);
  CHECK_FAILS(got.get(), invalid_argument, "launch of add", "more)");
}

TEST_CASE_FIXTURE(Pair, "long held chains pair in either order") {
  const auto count = static_cast<std::uint64_t>(scaled(3000));
  for (const bool reversed : {false, true}) {
    const pl::Buffer x = a.allocate(8);
    const pl::Buffer y = b.allocate(8 * count);
    for (std::uint64_t i = 0; i < count; ++i) {
      b.receive(i, y.slice(8 * i, 8));
      b.read(y.slice(8 * i, 8));
    }
    a.receive(count, x);
    for (std::uint64_t i = 0; i < count; ++i) {
      const std::uint64_t id = reversed ? count - 1 - i : i;
      a.fill(x, id);
      a.send(id, x);
    }
    b.send(count, b.allocate(8));
    const std::vector<std::uint64_t> found = download<std::uint64_t>(y);
    for (std::uint64_t i = 0; i < count; ++i) REQUIRE(found[i] == i);
  }
}

TEST_CASE_FIXTURE(Pair, "a cancelled operation no longer holds back what only it conflicted with") {
  const pl::Buffer x = upload(a, repeated(16, 1));
  a.send(1, x.slice(0, 8));
  const pl::Transfer bridge = a.receive(2, x);
  const pl::Future<void> before = a.fill(x.slice(8, 4), 0);
  const pl::Future<void> still_held = a.fill(x.slice(0, 4), 0);
  bridge.cancel();
  CHECK(before.wait_for(test_timeout));
  CHECK(a.fill(x.slice(12, 4), 0).wait_for(test_timeout));
  const pl::Future<void> also_held = a.fill(x.slice(4, 4), 0);
  CHECK_FALSE(also_held.wait_for(a_while));
  CHECK_FALSE(still_held.wait_for(0s));

  const pl::Buffer y = b.allocate(8);
  b.receive(1, y);
  CHECK(holds(y, repeated(8, 1)));
  CHECK(holds(x, repeated(16, 0)));
}

TEST_CASE_FIXTURE(Pair, "every way of waiting ends with the timeout") {
  const pl::Buffer y = b.allocate(4);
  CHECK_FAILS(b.receive(1, y, {.timeout = 0s}).get(), timeout);
  if (!node) CHECK_FAILS(b.receive(2, y, {.timeout = 5ms}).wait_on(nullptr), timeout);
  CHECK(b.receive(3, y, {.timeout = 5ms}).wait_for(std::chrono::hours::max()));
  CHECK_FAILS(b.sync(), timeout, "receive 3");
  CHECK_FALSE(a.receive(5, a.allocate(1), {.timeout = std::chrono::seconds::max()}).wait_for(-1s));
  b.receive(4, y, {.timeout = 0.005s});
  CHECK_FAILS(b.sync(), timeout, "receive 4");
}

TEST_CASE_FIXTURE(Pair, "pending says what each operation waits for") {
  const pl::Buffer y = b.allocate(4);
  b.receive(42, y);
  b.read(y);
  const std::vector<pl::Pending> pending = rt.pending();
  REQUIRE(pending.size() == 2);
  CHECK(pending[0].id == 42);
  CHECK(pending[0].side == pl::Side::receive);
  CHECK(pending[0].device == 1);
  CHECK(pending[0].peer.empty());
  CHECK(pending[0].age > 0ns);
  CHECK(pending[0].waits_for == "a send of id 42");
  CHECK(pending[1].side == pl::Side::none);
  CHECK(pending[1].operation == "read of 4 bytes");
  CHECK(pending[1].waits_for.starts_with("receive 42 on device 1"));

  a.send(42, a.allocate(4));
  b.sync();
  CHECK(rt.pending().empty());
}

}  // namespace
