// Promise 2, order. Most cases hold one operation with a latch, so that a missing fence shows every
// time.
#include "tests/support/rig.hpp"

namespace {

using namespace test;

constexpr std::size_t n = 1024;

std::vector<unsigned> all(unsigned value) {
  std::vector<unsigned> values(n, value);
  return values;
}

struct Stalling : Pair {
  Latch on_a{a};
  Latch on_b{b};
  pl::Kernel add = compile(a, "add");
  pl::Kernel assign = compile(b, "assign");
  pl::Buffer x = upload(a, all(1));
  pl::Buffer y = upload(b, all(100));
  pl::Buffer z = upload(b, all(0));

  Stalling() {
    // Where a and b differ in kind, the first launch compiles and loads.
    b.launch(add, {}, z, 0U, n);
    a.launch(assign, {}, x, x, n);
    a.sync();
    b.sync();
  }
};

void for_each_route(void (*test)(Stalling&, const pl::TransferOptions&)) {
  for (const pl::TransferOptions& options : Pair().routes()) {
    INFO(*options.route);
    Stalling fixture;
    test(fixture, options);
  }
}

TEST_CASE("a send sees all earlier writes") {
  for_each_route([](Stalling& s, const pl::TransferOptions& options) {
    s.on_a.stall(s.x, 1);
    const pl::Transfer copied = s.rt.copy(s.x, s.y, options);
    CHECK_FALSE(copied.wait_for(a_while));
    s.on_a.open();
    CHECK(download<unsigned>(s.y) == all(2));
  });
}

TEST_CASE("a receive overwrites nothing that earlier work still uses") {
  for_each_route([](Stalling& s, const pl::TransferOptions& options) {
    s.on_b.stall(s.y, 1);
    s.b.launch(s.assign, {}, pl::out(s.z), pl::in(s.y), n);
    const pl::Transfer copied = s.rt.copy(s.x, s.y, options);
    CHECK_FALSE(copied.wait_for(a_while));
    s.on_b.open();
    CHECK(download<unsigned>(s.z) == all(101));
    CHECK(download<unsigned>(s.y) == all(1));
  });
}

TEST_CASE("a send sees no later write") {
  for_each_route([](Stalling& s, const pl::TransferOptions& options) {
    s.on_b.stall(s.y);
    s.rt.copy(s.x, s.y, options);
    const pl::Future<void> later = s.a.launch(s.add, {}, s.x, 5U, n);
    CHECK_FALSE(later.wait_for(a_while));
    s.on_b.open();
    CHECK(download<unsigned>(s.y) == all(1));
    CHECK(download<unsigned>(s.x) == all(6));
  });
}

TEST_CASE("work after a receive sees its bytes") {
  for_each_route([](Stalling& s, const pl::TransferOptions& options) {
    s.on_a.stall(s.x, 1);
    s.rt.copy(s.x, s.y, options);
    const pl::Future<void> later = s.b.launch(s.add, {}, s.y, 5U, n);
    CHECK_FALSE(later.wait_for(a_while));
    s.on_a.open();
    CHECK(download<unsigned>(s.y) == all(7));
  });
}

TEST_CASE_FIXTURE(Stalling, "reads and writes keep their place among kernels") {
  on_a.stall(x, 1);
  const pl::Future<pl::Bytes> before = a.read(x);
  a.write(x.slice(0, 4), std::as_bytes(std::span<const unsigned>(all(50)).first(1)));
  a.launch(add, {}, x, 1U, n);
  const pl::Future<pl::Bytes> after = a.read(x.slice(0, 8));
  CHECK_FALSE(before.wait_for(a_while));
  on_a.open();
  CHECK(equal(before.get(), std::as_bytes(std::span<const unsigned>(all(2)))));
  CHECK(after.get().as<unsigned>()[0] == 51);
  CHECK(after.get().as<unsigned>()[1] == 3);
}

TEST_CASE_FIXTURE(Stalling, "more waiting operations than streams keep their order") {
  on_a.stall(x, 1);
  std::vector<pl::Future<pl::Bytes>> reads;
  for (std::uint64_t i = 0; i < 40; ++i) {
    rt.copy(x.slice(i * 4, 4), y.slice(i * 4, 4));
    b.launch(add, {}, y.slice(i * 4, 4), static_cast<unsigned>(i), std::size_t{1});
    reads.push_back(b.read(y.slice(i * 4, 4)));
    a.fill(x.slice(i * 4, 4), 0);
  }
  CHECK_FALSE(reads.back().wait_for(a_while));
  on_a.open();
  for (unsigned i = 0; i < reads.size(); ++i) CHECK(reads[i].get().as<unsigned>()[0] == 2 + i);
}

TEST_CASE_FIXTURE(Stalling, "copies overlap compute, and do not queue behind another copy's wait") {
  const pl::Buffer other = upload(a, all(9));
  a.sync();
  on_a.stall(x);
  const pl::Transfer blocked = rt.copy(x, y);
  CHECK(rt.copy(other, z).wait_for(test_timeout));
  CHECK(download<unsigned>(z) == all(9));
  CHECK(download<unsigned>(other) == all(9));
  CHECK_FALSE(blocked.wait_for(0s));
  on_a.open();
}

TEST_CASE_FIXTURE(Stalling, "a launch settles without waiting for later ones") {
  const pl::Future<void> first = a.launch(add, {}, x, 1U, n);
  on_a.stall(x);
  CHECK(first.wait_for(test_timeout));
}

TEST_CASE_FIXTURE(Stalling, "conflicts go by address and by bytes, not by handles") {
  rt.keep("y", y);
  const pl::Buffer alias = node ? rt.open("y") : b.wrap(y.address(), y.size());
  b.receive(1, y.slice(8, 8));
  const pl::Future<pl::Bytes> overlapping = b.read(alias.slice(15, 2));
  CHECK(b.read(alias.slice(0, 8)).wait_for(test_timeout));
  CHECK(b.fill(y.slice(17, 8), 'x').wait_for(test_timeout));
  // These pass all of y, but touch other bytes than the receive.
  CHECK(b.launch(assign, {}, pl::out(z), pl::in(y, y.slice(0, 4)), std::size_t{1})
            .wait_for(test_timeout));
  CHECK(b.launch(assign, {}, pl::out(y, y.slice(0, 4)), pl::in(z), std::size_t{1})
            .wait_for(test_timeout));
  CHECK_FALSE(overlapping.wait_for(a_while));
  a.send(1, upload(a, repeated(8, 0xee)));
  CHECK(equal(overlapping.get(), Data{std::byte{0xee}, std::byte{100}}));
}

TEST_CASE_FIXTURE(Stalling, "readers do not wait for each other") {
  b.send(1, y);
  CHECK(b.launch(assign, {}, pl::out(z), pl::in(y), n).wait_for(test_timeout));
  CHECK(b.read(y).wait_for(test_timeout));
  CHECK_FALSE(b.launch(add, {}, y, 1U, n).wait_for(a_while));
}

TEST_CASE_FIXTURE(Pair, "rounds of fill, transfer and check, with no wait on the host") {
  const std::size_t count = mib;
  const pl::Shape shape{.grid = 16, .block = 64};
  const pl::Kernel number = compile(a, "number");
  const pl::Kernel verify = compile(b, "verify");
  const pl::Buffer x = a.allocate(4 * count);
  const pl::Buffer y = b.allocate(4 * count);
  for (const pl::TransferOptions& options : routes()) {
    const pl::Buffer wrong = upload(b, std::vector{0U});
    const auto rounds = static_cast<unsigned>(scaled(1000));
    for (unsigned round = 1; round <= rounds; ++round) {
      a.launch(number, shape, pl::out(x), round, count);
      a.send(1, x, options);
      b.receive(1, y);
      b.launch(verify, shape, pl::in(y), round, count, wrong);
    }
    CHECK(download<unsigned>(wrong) == std::vector{0U});
    b.launch(verify, shape, pl::in(y), rounds + 1, count, wrong);  // The check can fail.
    CHECK(download<unsigned>(wrong) == std::vector{unsigned{count}});
  }
}

TEST_CASE_FIXTURE(Stalling, "a dropped source is not reused while its send is queued") {
  on_a.stall(x, 1);
  const void* const address = x.address();
  a.send(1, x);
  x = {};
  const pl::Buffer next = upload(a, all(0xbad));
  CHECK(next.address() != address);
  b.receive(1, y);
  on_a.open();
  CHECK(download<unsigned>(y) == all(2));
}

}  // namespace
