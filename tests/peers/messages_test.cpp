// Messages, between two runtimes and within one.
#include "api/handles.hpp"
#include "tests/peers/support.hpp"

namespace {

using namespace test;

TEST_CASE_FIXTURE(Linked,
                  "messages have ids of their own, keep their order, and need not be awaited") {
  const auto waiting = two.receive_message(99, {.peer = "a"});
  b.sync();
  CHECK(arrives(one, "a", two, "b"));
  for (const std::uint64_t size : {5UL, 0UL, mib})
    one.send_message(99, noise(size, size), {.peer = "b"}).get();
  CHECK(equal(waiting.get(), noise(5, 5)));
  CHECK(two.receive_message(99, {.peer = "a"}).get().empty());
  one.close();
  REQUIRE(eventually([&] { return two.stats().connected_peers == 0; }));
  CHECK(equal(two.receive_message(99, {.peer = "a"}).get(), noise(mib, mib)));
  CHECK_FAILS(two.send_message(1, noise(mib + 1, 1)), resource_limit, "1048577", "1048576");
  CHECK_FAILS(two.receive_message(1, {.peer = "c"}), not_found, "'c'");
}

TEST_CASE_FIXTURE(Linked, "a receive_message that times out or is cancelled takes no turn") {
  REQUIRE(arrives(one, "a", two, "b"));
  for (const char* sender : {"a", ""}) {
    const pl::Runtime& source = *sender != 0 ? one : two;
    const auto receive = [&](pl::Timeout timeout) {
      return two.receive_message(1, {sender, timeout});
    };
    for (int poll = 0; poll < 3; ++poll) CHECK_FAILS(receive(1ms).get(), timeout);
    CHECK(pl::detail::Handles::ticket(receive(test_timeout)).cancel());
    CHECK(two.stats().failed_turns == 0);
    for (const unsigned seed : {1U, 2U})
      source.send_message(1, noise(9, seed), {.peer = "b"}).get();
    const pl::Message first = receive(test_timeout).get();
    pl::detail::Handles::service(two).put_back(1, first, nullptr);
    for (const unsigned seed : {1U, 2U}) CHECK(equal(receive(test_timeout).get(), noise(9, seed)));
  }
}

TEST_CASE("a message to this runtime arrives too, and one past the limit keeps its turn") {
  const pl::Runtime rt({.devices = {"host"}, .limits = {.message_bytes = 100}});
  rt.send_message(1, noise(60, 1)).get();
  CHECK_FAILS(rt.send_message(1, noise(60, 2)).get(), resource_limit, "message_bytes");
  rt.send_message(1, noise(30, 3)).get();
  CHECK(equal(rt.receive_message(1).get(), noise(60, 1)));
  CHECK_FAILS(rt.receive_message(1).get(), resource_limit, "kept its turn");
  CHECK(equal(rt.receive_message(1).get(), noise(30, 3)));
  CHECK_FAILS(rt.receive_message(1, {.timeout = 1ms}).get(), timeout, "a message of id 1");
}

TEST_CASE("a message to this runtime arrives, however short its timeout") {
  const pl::Runtime rt({.devices = {"host"}});
  for (int round = 0; round < scaled(5000); ++round) {
    REQUIRE_NOTHROW(rt.send_message(1, noise(9, 1), {.timeout = 0s}).get());
    REQUIRE(rt.receive_message(1).get().size() == 9);
  }
}

TEST_CASE("a message that has arrived is received, however soon the runtime is closed") {
  for (int round = 0; round < scaled(200); ++round) {
    pl::Runtime rt({.devices = {"host"}});
    const pl::Future<pl::Bytes> got = rt.receive_message(1);
    const pl::Future<void> sent = rt.send_message(1, noise(9, 1));
    rt.close();
    REQUIRE_NOTHROW(sent.get());
    REQUIRE(equal(got.get(), noise(9, 1)));
  }
}

}  // namespace
