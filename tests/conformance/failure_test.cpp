// Promise 5: failure is never silent.
#include "tests/support/rig.hpp"

namespace {

using namespace test;

struct Marked : Pair {
  Marked() { CHECK_FAILS(b.receive(1, y.slice(4, 4), {.timeout = 0s}).get(), timeout); }

  pl::Buffer y = upload(b, std::vector{1U, 2U, 3U});
};

TEST_CASE_FIXTURE(Marked,
                  "work that reads marked bytes fails with the first cause, and marks its own") {
  const pl::Kernel assign = compile(b, "assign");
  const pl::Buffer z = upload(b, std::vector{0U, 0U, 0U});
  CHECK_FAILS(b.launch(assign, {}, pl::out(z), pl::in(y), std::size_t{3}).get(), dependency_failed,
              "launch of assign", "receive 1", "timeout");
  const pl::Buffer x = a.allocate(z.size());
  const pl::Transfer sent = b.send(2, z);
  CHECK_FAILS(sent.get(), dependency_failed, "receive 1");
  CHECK_FAILS(a.receive(2, x).get(), dependency_failed, "receive 1");
  CHECK_FAILS(a.read(x).get(), dependency_failed, "receive 1", "clear_failure");

  z.clear_failure();
  CHECK(download<unsigned>(z) == std::vector{0U, 0U, 0U});
}

TEST_CASE_FIXTURE(Marked, "only the bytes that should have been written are marked") {
  CHECK(download<unsigned>(y.slice(0, 4)) == std::vector{1U});
  CHECK(download<unsigned>(y.slice(8, 4)) == std::vector{3U});
  b.fill(y.slice(4, 3), 'x');
  CHECK(holds(y.slice(4, 3), repeated(3, 'x')));
  CHECK_FAILS(b.read(y.slice(7, 1)).get(), dependency_failed);
}

TEST_CASE_FIXTURE(Marked, "whatever overwrites a mark clears it") {
  SUBCASE("write") { b.write(y, repeated(12, 0)); }
  SUBCASE("fill") { b.fill(y, 0); }
  SUBCASE("receive") { rt.copy(upload(a, repeated(12, 0)), y); }
  SUBCASE("out") {
    b.launch(compile(b, "assign"), {}, pl::out(y), pl::in(upload(b, repeated(12, 0))),
             std::size_t{3});
  }
  CHECK(holds(y, repeated(12, 0)));
}

TEST_CASE_FIXTURE(Marked, "a kernel that also reads, or does not run, clears nothing") {
  const pl::Kernel assign = compile(b, "assign");
  b.launch(assign, pl::elementwise(0), pl::out(y), nullptr, std::size_t{0}).get();
  CHECK_FAILS(b.launch(assign, {}, pl::out(y), pl::in(y), std::size_t{3}).get(), dependency_failed);
  CHECK_FAILS(b.read(y.slice(0, 4)).get(), dependency_failed);
}

TEST_CASE_FIXTURE(Marked, "a mark lasts until the last handle to its bytes is dropped") {
  void* const address = y.address();
  if (!node) CHECK_FAILS(b.read(b.wrap(address, 12)).get(), dependency_failed);
  CHECK_FAILS(b.read(y).get(), dependency_failed);
  b.sync();
  y = {};
  y = b.allocate(12);
  REQUIRE(y.address() == address);
  CHECK_NOTHROW(b.read(y).get());
}

TEST_CASE_FIXTURE(Pair, "marks are set and cleared in call order") {
  const pl::Buffer y = upload(b, std::vector{1U});
  const pl::Transfer earlier = b.send(1, y);
  const pl::Transfer failing = b.receive(2, y);
  const pl::Future<pl::Bytes> doomed = b.read(y);
  y.clear_failure();
  const pl::Future<pl::Bytes> excused = b.read(y);
  failing.cancel();
  CHECK_FAILS(doomed.get(), dependency_failed, "cancelled");
  CHECK(excused.get().as<unsigned>()[0] == 1);

  const pl::Buffer x = a.allocate(4);
  a.receive(1, x);
  CHECK(download<unsigned>(x) == std::vector{1U});
  CHECK_NOTHROW(earlier.get());

  const pl::Transfer overwritten = b.receive(3, y);
  b.fill(y, 9U);
  overwritten.cancel();
  CHECK(download<unsigned>(y) == std::vector{9U});
}

TEST_CASE_FIXTURE(Pair, "a mark on wrapped memory ends once the application knows of its failure") {
  if (lacks("wrap")) return;
  const pl::Buffer memory = upload(b, noise(4096, 1));
  b.sync();
  const pl::Buffer pages = b.wrap(memory.address(), memory.size());
  for (const pl::Buffer& view :
       {pages.slice(64, 64), pages.blocks(64, std::vector{9, 2, 30, 4, 7})}) {
    const pl::Transfer got = b.receive(1, view, {.timeout = 0s});
    REQUIRE(got.wait_for(test_timeout));
    const pl::Buffer copy = b.allocate(view.size());
    const pl::Transfer early = rt.copy(view, copy);
    CHECK_FAILS(got.get(), timeout);
    CHECK_NOTHROW(b.read(view).get());
    CHECK_FAILS(early.get(), dependency_failed);
    CHECK_FAILS(b.read(copy).get(), dependency_failed, "receive 1");

    const pl::Transfer dropped = b.receive(2, view);
    const auto before = b.read(view);
    CHECK(dropped.cancel());
    CHECK_NOTHROW(b.read(view).get());
    CHECK_FAILS(before.get(), dependency_failed, "cancelled");
  }
  CHECK(holds(pages, noise(4096, 1)));
}

TEST_CASE_FIXTURE(Pair, "each failed write of wrapped memory needs its own failure thrown") {
  if (lacks("wrap")) return;
  const pl::Buffer memory = b.allocate(16);
  const pl::Buffer first = b.wrap(memory.address(), 16).slice(0, 8);
  const pl::Buffer second = b.wrap(memory.address(), 16).slice(8, 8);
  const pl::Transfer got = b.receive(1, first);
  const pl::Transfer copied = rt.copy(first, second);
  CHECK(got.cancel());
  CHECK_FAILS(b.read(second).get(), dependency_failed);
  CHECK_FAILS(copied.get(), dependency_failed);
  CHECK_NOTHROW(b.read(second).get());
}

TEST_CASE_FIXTURE(Pair, "a failure runs down a long chain, and none of it runs") {
  const pl::Kernel add = compile(b, "add");
  const pl::Buffer y = upload(b, std::vector{1U});
  const pl::Transfer got = b.receive(1, y);
  pl::Future<void> last;
  for (int i = 0; i < scaled(100'000); ++i) last = b.launch(add, {}, y, 1U, std::size_t{1});
  got.cancel();
  CHECK_FAILS(last.get(), dependency_failed, "receive 1");
  CHECK_FAILS(b.sync(), cancelled, "receive 1");
  y.clear_failure();
  CHECK(download<unsigned>(y) == std::vector{1U});
}

TEST_CASE_FIXTURE(Pair, "an operation succeeds only after those whose results it read") {
  const pl::Kernel add = compile(b, "add");
  const pl::Buffer x = a.allocate(4);
  const pl::Buffer y = b.allocate(4);
  for (int i = 0; i < scaled(200); ++i) {
    const pl::Future<void> filled = a.fill(x, i);
    const pl::Transfer copied = rt.copy(x, y);
    b.launch(add, {}, y, 1U, std::size_t{1}).get();
    REQUIRE(copied.wait_for(0s));
    REQUIRE(filled.wait_for(0s));
  }
}

TEST_CASE_FIXTURE(Pair, "sync throws the first failure that nobody looked at, once") {
  const pl::Transfer first = b.receive(1, b.allocate(4));
  const pl::Transfer second = b.receive(2, b.allocate(4));
  const pl::Transfer third = b.receive(3, b.allocate(4));
  third.cancel();
  second.cancel();
  first.cancel();
  CHECK_FAILS(first.get(), cancelled);
  CHECK_NOTHROW(a.sync());
  CHECK_FAILS(b.sync(), cancelled, "receive 2");
  CHECK_NOTHROW(b.sync());

  CHECK_FAILS(rt.copy(a.allocate(1), b.allocate(2)).get(), size_mismatch);
  CHECK_NOTHROW(a.sync());
  CHECK_NOTHROW(b.sync());
  rt.copy(a.allocate(1), b.allocate(2));
  CHECK_FAILS(a.sync(), size_mismatch);
}

TEST_CASE("a kernel fault loses the device for good, and everything settles") {
  if (!rig().survives_faults) return skip("a fault on a real GPU has a process of its own");
  const Pair pair;
  const auto& [node, rt, a, b] = pair;
  const pl::Kernel trap =
      a.compile({.source = "__global__ void k(int*) { __trap(); }", .entry = "k"});
  const pl::Buffer x = a.allocate(4);
  const pl::Buffer y = b.allocate(4);
  const pl::Transfer unpaired = a.receive(9, a.allocate(4));
  const pl::Future<void> faulty = a.launch(trap, {}, x);
  const pl::Transfer copied = rt.copy(x, y);
  const pl::Future<pl::Bytes> downstream = b.read(y);

  CHECK_FAILS(faulty.get(), device_lost, "launch of k");
  CHECK_FAILS(copied.get(), device_lost);
  CHECK_FAILS(unpaired.get(), device_lost);
  CHECK_FAILS(pair.a.fill(x, 0).get(), device_lost);
  CHECK_FAILS(pair.a.allocate(1), device_lost);
  CHECK_FAILS(pair.a.sync(), device_lost);
  if (shared_gpu(a) >= 0 && shared_gpu(a) == shared_gpu(b)) {
    CHECK_FAILS(downstream.get(), device_lost);
    CHECK_FAILS(pair.b.fill(y, 0).get(), device_lost);
  } else {
    CHECK_FAILS(downstream.get(), dependency_failed, "device_lost");
    CHECK(holds(upload(b, noise(9, 9)), noise(9, 9)));
  }
}

}  // namespace
