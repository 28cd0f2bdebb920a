// Promise 4, every future settles once, and promise 6, lifetime.
#include <pthread.h>

#include <atomic>
#include <future>
#include <optional>
#include <thread>

#include "tests/support/rig.hpp"

namespace {

using namespace test;

std::string thread_name() {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  return name.data();
}

TEST_CASE_FIXTURE(Pair, "callbacks run once, in order, off the server threads") {
  std::vector<std::string> calls;
  const pl::Transfer got = b.receive(1, b.allocate(4));
  got.on_ready([&] { calls.push_back(thread_name()); });
  got.on_ready([] { throw std::runtime_error("oops"); });
  got.on_ready([&, token = std::make_unique<int>()](const pl::Transfer& settled) {
    calls.push_back(std::to_string(settled.get().bytes));
  });
  const std::string log = stderr_of([&] {
    a.send(1, a.allocate(4));
    rt.close();
  });
  got.on_ready([&] { calls.emplace_back("at once"); });
  CHECK(calls == std::vector<std::string>{"pl-callbacks", "4", "at once"});
  CHECK(log.find("a callback threw: oops") != std::string::npos);
}

TEST_CASE_FIXTURE(Pair, "a callback may wait for the runtime, even for a timeout") {
  std::promise<std::string> outcome;
  const pl::Transfer got = b.receive(1, b.allocate(4));
  got.on_ready([&] {
    outcome.set_value(
        mismatch([&] { b.receive(2, b.allocate(4), {.timeout = 1ms}).get(); }, pl::Errc::timeout));
  });
  got.cancel();
  CHECK(outcome.get_future().get() == "");
  rt.close();
}

TEST_CASE("a callback may destroy the runtime") {
  auto pair = std::make_unique<Pair>();
  const pl::Transfer waiting = pair->b.receive(2, pair->b.allocate(4));
  const pl::Transfer got = pair->b.receive(1, pair->b.allocate(4));
  std::atomic<bool> done = false;
  got.on_ready([&] {
    pair.reset();
    done = true;
  });
  got.cancel();
  CHECK(eventually([&] { return done.load(); }));
  CHECK_FAILS(waiting.get(), shutting_down);
}

TEST_CASE_FIXTURE(Pair, "cancel and timeout race with pairing, and both halves agree") {
  const pl::Buffer x = a.allocate(4);
  const pl::Buffer y = upload(b, std::vector{0});
  int delivered = 0;
  for (int i = 1; i <= scaled(300); ++i) {
    a.fill(x, i);
    const pl::Transfer sent =
        a.send(1, x, {.timeout = std::chrono::microseconds(i % 2 == 0 ? i : 1'000'000)});
    const std::jthread rival([&] { sent.cancel(); });
    const pl::Transfer got = b.receive(1, y);
    const bool sent_ok = mismatch([&] { sent.get(); }, pl::Errc::cancelled) == "no error";
    REQUIRE(sent_ok == (mismatch([&] { got.get(); }, pl::Errc::cancelled) == "no error"));
    if (sent_ok) delivered = i;
    y.clear_failure();
    REQUIRE(download<int>(y) == std::vector{delivered});
  }
}

TEST_CASE_FIXTURE(Pair, "a wrap's owner lives until its work is done, and dies off the servers") {
  if (lacks("wrap")) return;
  const pl::Buffer memory = upload(a, std::vector{7U});
  std::promise<std::string> died_on;
  std::future<std::string> death = died_on.get_future();
  a.send(1, a.wrap(memory.address(), 4, std::shared_ptr<void>(&died_on, [&](void*) {
                     died_on.set_value(thread_name());
                   })));
  CHECK(death.wait_for(a_while) == std::future_status::timeout);
  const pl::Buffer y = b.allocate(4);
  b.receive(1, y);
  CHECK(death.get() == "pl-callbacks");
  CHECK(download<unsigned>(y) == std::vector{7U});
  rt.close();
}

TEST_CASE_FIXTURE(Pair, "queued work keeps its kernel alive") {
  const pl::Buffer y = b.allocate(4);
  b.receive(1, y);
  b.launch(compile(b, "add"), {}, y, 1U, std::size_t{1});
  compile(b, "number");  // Unloads what has been dropped.
  a.send(1, upload(a, std::vector{1U}));
  CHECK(download<unsigned>(y) == std::vector{2U});
}

TEST_CASE_FIXTURE(Pair, "close fails unpaired halves, and waits for running work") {
  Latch latch(a);
  const pl::Buffer x = upload(a, std::vector{1U});
  const pl::Buffer y = b.allocate(4);
  const pl::Buffer z = b.allocate(4);
  latch.stall(x, 1);
  rt.copy(x, y);
  const pl::Future<pl::Bytes> finishing = b.read(y);
  const pl::Transfer unpaired = b.receive(1, z, {.timeout = pl::forever});
  const pl::Future<pl::Bytes> behind = b.read(z);

  std::future<void> closing = std::async(std::launch::async, [&] { rt.close(); });
  CHECK_FAILS(unpaired.get(), shutting_down, "receive 1");
  CHECK_FAILS(behind.get(), dependency_failed, "shutting_down");
  CHECK(closing.wait_for(a_while) == std::future_status::timeout);
  latch.open();
  rt.close();
  REQUIRE(finishing.wait_for(0s));
  CHECK(finishing.get().as<unsigned>()[0] == 2);
}

TEST_CASE("a kept buffer lives under its name until it is dropped") {
  Pair pair({.kept_buffers = 1});
  const pl::Runtime& rt = pair.rt;
  rt.keep("x", upload(pair.b, std::vector{1U, 2U, 3U}).slice(4, 8));
  pl::Buffer x = rt.open("x");
  CHECK((x.device() == pair.b && download<unsigned>(x) == std::vector{2U, 3U}));
  CHECK_FAILS(rt.keep("x", x), invalid_argument, "already");
  CHECK_FAILS(rt.keep("y", x), resource_limit, "kept_buffers");
  CHECK_FAILS(rt.keep("", x), invalid_argument, "name");
  CHECK_FAILS(rt.keep("y", x.strided({2}, {4}, 1)), invalid_argument, "scattered");
  rt.drop("x");
  CHECK_FAILS(rt.open("x"), not_found, "'x'");
  CHECK_FAILS(rt.drop("x"), not_found, "'x'");
  CHECK(download<unsigned>(x)[1] == 3);
  x = {};
  CHECK(rt.stats().bytes_in_use == 0);
  rt.keep("until the end", pair.a.allocate(1));
}

TEST_CASE("handles outlive the runtime") {
  std::optional<Pair> pair(std::in_place);
  const pl::Device device = pair->a;
  const pl::Buffer x = upload(device, noise(100, 1));
  const pl::Kernel add = compile(device, "add");
  pl::Future<pl::Bytes> read = device.read(x);
  const pl::Transfer copied = pair->rt.copy(x, pair->b.allocate(100));
  pair.reset();

  CHECK(copied.get().bytes == 100);
  CHECK_FALSE(copied.cancel());
  const pl::Bytes bytes = std::exchange(read, {}).get();
  CHECK(equal(bytes, noise(100, 1)));
  CHECK(x.slice(1, 2).device() == device);
  CHECK_FAILS(device.allocate(1), shutting_down);
  CHECK_FAILS(compile(device, "add"), shutting_down);
  CHECK_FAILS(device.read(x).get(), shutting_down);
  CHECK_FAILS(device.send(1, x).get(), shutting_down);
  CHECK_FAILS(device.launch(add, {}, x, 1U, std::size_t{1}).get(), shutting_down);
}

TEST_CASE("closing under the feet of other threads settles all that they post") {
  for (int round = 0; round < 3; ++round) {
    Pair pair;
    const pl::Buffer x = pair.a.allocate(64 * kib);
    const pl::Buffer y = pair.b.allocate(64 * kib);
    std::array<std::vector<pl::Transfer>, 2> posted;
    {
      const std::jthread sender([&] {
        for (int i = 0; i < 300; ++i) posted[0].push_back(pair.a.send(1, x));
      });
      const std::jthread receiver([&] {
        for (int i = 0; i < 300; ++i) posted[1].push_back(pair.b.receive(1, y));
      });
      std::this_thread::sleep_for(round * 100us);
      pair.rt.close();
    }
    for (std::size_t i = 0; i < 300; ++i) {
      REQUIRE((posted[0][i].wait_for(0s) && posted[1][i].wait_for(0s)));
      REQUIRE(mismatch([&] { posted[0][i].get(); }, pl::Errc::shutting_down) ==
              mismatch([&] { posted[1][i].get(); }, pl::Errc::shutting_down));
    }
  }
}

TEST_CASE_FIXTURE(Pair, "two runtimes share no ids, and assigning to one closes it") {
  Pair other;
  const pl::Transfer sent = a.send(1, a.allocate(4));
  const pl::Transfer got = other.b.receive(1, other.b.allocate(4));
  CHECK_FALSE(got.wait_for(a_while));
  other.rt = std::move(rt);
  CHECK_FAILS(got.get(), shutting_down);
  b.receive(1, b.allocate(4));
  CHECK(sent.get().bytes == 4);
}

}  // namespace
