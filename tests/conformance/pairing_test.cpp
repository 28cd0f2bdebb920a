// Promise 1, pairing, and promise 7, no silent slow path.
#include <thread>

#include "tests/support/described.hpp"
#include "tests/support/rig.hpp"

namespace {

using namespace test;

TEST_CASE("every size arrives on every route, whichever half comes first") {
  const Pair pair({.staging_bytes = 256 * kib});
  for (const pl::TransferOptions& options : pair.routes()) {
    for (const std::uint64_t size : {0UL, 1UL, 32 * kib - 1, 32 * kib, 32 * kib + 1, 3 * mib + 5}) {
      CAPTURE(size);
      const Data data = noise(size + 3, size);
      const pl::Buffer x = upload(pair.a, data).slice(3, size);
      const pl::Buffer y = upload(pair.b, repeated(size + 2, 9));
      if (size % 2 == 0) pair.a.send(1, x);
      const pl::Transfer got = pair.b.receive(1, y.slice(1, size), options);
      if (size % 2 == 1) pair.a.send(1, x);
      Data expected = repeated(size + 2, 9);
      std::copy(data.begin() + 3, data.end(), expected.begin() + 1);
      CHECK(holds(y, expected));
      CHECK(got.get().route == *options.route);
      CHECK(got.get().bytes == size);
    }
  }
}

TEST_CASE_FIXTURE(Pair, "a lone small transfer is complete when it settles, at any alignment") {
  const Data data = noise(17 * kib, 1);
  const pl::Buffer x = upload(a, data);
  const pl::Buffer y = b.allocate(data.size());
  for (const std::uint64_t size : {1UL, 12UL, 4096UL, 16 * kib - 1, 16 * kib, 16 * kib + 1}) {
    for (const std::uint64_t offset : {0U, 1U, 4U, 16U}) {
      b.fill(y, std::uint8_t{0}).get();
      rt.copy(x.slice(0, size), y.slice(offset, size)).get();
      Data expected = repeated(data.size(), 0);
      std::copy_n(data.data(), size, &expected[offset]);
      CHECK_MESSAGE(holds(y, expected), size, " at ", offset);
    }
  }
}

TEST_CASE_FIXTURE(Pair, "copy moves bytes between any two devices, and within one") {
  const Data data = noise(100 * kib, 1);
  pl::Buffer from = upload(a, data);
  for (std::size_t i = 0; i <= 2 * rt.device_count(); ++i) {
    const pl::Buffer to = rt.device((i + 1) / 2 % rt.device_count()).allocate(data.size());
    rt.copy(from, to);
    from = to;
  }
  CHECK(holds(from, data));
  CHECK_FAILS(rt.copy(from.slice(0, 8), from.slice(4, 8)).get(), invalid_argument, "overlap");
}

TEST_CASE_FIXTURE(Pair, "the n-th send of an id meets its n-th receive, and ids are independent") {
  const std::uint64_t big = ~std::uint64_t{0};
  const pl::Buffer y = b.allocate(24);
  for (unsigned i = 0; i < 3; ++i) a.send(big, upload(a, std::vector{i}));
  for (unsigned i = 0; i < 3; ++i) b.receive(0, y.slice(i * 4UL, 4));
  for (unsigned i = 3; i < 6; ++i) b.receive(big, y.slice(i * 4UL, 4));
  for (unsigned i = 10; i < 13; ++i) a.send(0, upload(a, std::vector{i}));
  CHECK(download<unsigned>(y) == std::vector{10U, 11U, 12U, 0U, 1U, 2U});
}

TEST_CASE_FIXTURE(Pair, "unequal sizes fail both halves and write nothing") {
  const pl::Buffer y = upload(b, repeated(16, 1));
  const pl::Transfer sent = a.send(1, upload(a, repeated(12, 2)));
  const pl::Transfer got = b.receive(1, y);
  CHECK_FAILS(sent.get(), size_mismatch, "send 1", "12", "16");
  CHECK_FAILS(got.get(), size_mismatch, "receive 1", "12", "16");
  y.clear_failure();
  CHECK(holds(y, repeated(16, 1)));

  a.send(1, upload(a, repeated(16, 3)));
  b.receive(1, y);
  CHECK(holds(y, repeated(16, 3)));
}

TEST_CASE_FIXTURE(Pair, "a half that fails unpaired keeps its turn") {
  const auto send = [&](unsigned value, const pl::TransferOptions& options = {}) {
    return a.send(5, upload(a, std::vector{value}), options);
  };
  const pl::Buffer y = b.allocate(4);
  const pl::Transfer timed = send(1, {.timeout = 1ms});
  send(2, {.timeout = pl::forever});
  const pl::Transfer cancelled = send(3);
  send(4);
  CHECK(cancelled.cancel());
  CHECK_FALSE(cancelled.cancel());
  CHECK_FAILS(cancelled.get(), cancelled, "send 5");
  CHECK_FAILS(timed.get(), timeout, "send 5", "0.001 s", "a receive of id 5");
  CHECK(rt.stats().failed_turns == 2);

  CHECK_FAILS(b.receive(5, y).get(), timeout, "receive 5", "kept its turn");
  b.receive(5, y);
  CHECK(download<unsigned>(y) == std::vector{2U});
  CHECK_FAILS(b.receive(5, y).get(), cancelled);
  b.receive(5, y);
  CHECK(download<unsigned>(y) == std::vector{4U});
  CHECK(rt.stats().failed_turns == 0);
}

TEST_CASE_FIXTURE(Pair, "forget drops failed turns, and leaves waiting halves") {
  const pl::Buffer y = b.allocate(4);
  b.receive(5, y).cancel();
  b.receive(5, y);
  b.receive(6, b.allocate(4)).cancel();
  rt.forget(5);
  rt.forget(99);
  a.send(5, upload(a, std::vector{7U}));
  CHECK(download<unsigned>(y) == std::vector{7U});
  CHECK_FAILS(a.send(6, a.allocate(4)).get(), cancelled);
}

TEST_CASE_FIXTURE(Pair, "a call that throws takes no turn") {
  const pl::Buffer x = upload(a, std::vector{1U});
  const pl::Buffer y = b.allocate(4);
  CHECK_FAILS(a.send(1, x, {.timeout = -1s}), invalid_argument, "timeout");
  CHECK_FAILS(a.send(1, x, {.peer = "else\nwhere"}), not_found, "'else\\x0awhere'");
  CHECK_FAILS(rt.forget(1, "elsewhere"), not_found);
  a.send(1, x);
  CHECK_FAILS(b.send(1, y), invalid_argument, "device 0", "unpaired send");
  b.receive(1, y).get();
  CHECK(rt.stats().failed_turns == 0);

  b.send(1, y);  // No longer ambiguous.
  CHECK(a.receive(1, x).get().bytes == 4);
}

TEST_CASE_FIXTURE(Pair, "cancel fails a held pair, and is too late for a finished one") {
  const pl::Buffer x = a.allocate(4);
  const pl::Buffer y = b.allocate(4);
  const pl::Transfer blocker = a.receive(1, x);
  const pl::Transfer sent = a.send(2, x);
  const pl::Transfer got = b.receive(2, y);
  CHECK(got.cancel());
  CHECK_FAILS(sent.get(), cancelled, "send 2", "receive 2");
  CHECK_FAILS(rt.copy(x, y, {.timeout = 1ms}).get(), timeout, "receive 1");
  CHECK(rt.stats().failed_turns == 0);

  b.send(1, upload(b, std::vector{3U})).get();
  CHECK_FALSE(blocker.cancel());
  CHECK(blocker.get().bytes == 4);
}

TEST_CASE_FIXTURE(Pair, "a route that is insisted on is taken, or the pair fails") {
  const pl::Buffer x = a.allocate(64);
  const pl::Buffer y = b.allocate(64);
  CHECK(rt.copy(x, y, {.route = pl::Route::staged}).get().reason == "the caller asked for it");
  if (const pl::RouteInfo usual = rt.route(a, b); usual.route == pl::Route::staged) {
    CHECK_FAILS(rt.copy(x, y, {.route = pl::Route::direct}).get(), unavailable, usual.reason);
  }
  a.send(1, x, {.route = pl::Route::direct});
  CHECK_FAILS(b.receive(1, y, {.route = pl::Route::staged}).get(), invalid_argument, "direct",
              "staged");
}

TEST_CASE_FIXTURE(Pair, "concurrent calls take one order for pairing and for memory") {
  // Each send reads a counter that every thread bumps, so the values must rise in pairing order.
  const unsigned threads = 4;
  const auto rounds = static_cast<unsigned>(scaled(200));
  const pl::Kernel add = compile(a, "add");
  const pl::Buffer counter = upload(a, std::vector{0U});
  const pl::Buffer log = b.allocate(4UL * threads * rounds);
  std::vector<std::jthread> callers;
  for (unsigned t = 0; t < threads; ++t) {
    callers.emplace_back([&] {
      for (unsigned i = 0; i < rounds; ++i) {
        a.launch(add, {}, counter, 1U, std::size_t{1});
        a.send(1, counter);
      }
    });
  }
  for (std::uint64_t at = 0; at < log.size(); at += 4) b.receive(1, log.slice(at, 4));
  const std::vector<unsigned> seen = download<unsigned>(log);
  CHECK(std::is_sorted(seen.begin(), seen.end()));
  CHECK(seen.front() >= 1);
  CHECK(seen.back() == threads * rounds);
}

TEST_CASE_FIXTURE(Pair, "halves of different element types fail, and write nothing") {
  const pl::Buffer x = upload(a, noise(16, 1));
  const pl::Buffer y = upload(b, repeated(16, 0));
  const pl::Transfer sent = Described(x, bfloat16).post(pl::Side::send, 1);
  CHECK_FAILS(Described(y, float16).post(pl::Side::receive, 1).get(), invalid_argument, "bfloat16");
  CHECK_FAILS(sent.get(), invalid_argument, "float16");
  y.clear_failure();
  CHECK(holds(y, repeated(16, 0)));
  Described(x, bfloat16).post(pl::Side::send, 1);
  b.receive(1, y);
  CHECK(holds(y, noise(16, 1)));
}

TEST_CASE_FIXTURE(Pair, "a list may name memory twice where its source does too") {
  const Data data = noise(600 * kib, 1);
  const pl::Buffer x = upload(a, data);
  const auto list = [](const pl::Buffer& all, std::uint64_t last) {
    return Described(
        {all.slice(0, 300 * kib), all.slice(300 * kib, 300 * kib), all.slice(last, 300 * kib)});
  };
  for (const pl::TransferOptions& route : routes()) {
    const pl::Buffer y = b.allocate(x.size());
    list(x, 0).post(pl::Side::send, 1, route);
    list(y, 0).post(pl::Side::receive, 1);
    CHECK(holds(y, data));
    list(x, 300 * kib).post(pl::Side::send, 1, route);
    CHECK_FAILS(list(y, 0).post(pl::Side::receive, 1).get(), invalid_argument, "same memory");
    CHECK_FAILS(list(y, 4).post(pl::Side::receive, 1), invalid_argument, "twice");
  }
}

}  // namespace
