// The promises, between two runtimes.
#include <cstring>
#include <numeric>

#include "tests/peers/support.hpp"
#include "tests/support/described.hpp"

namespace {

using namespace test;

TEST_CASE("every size arrives both ways, over TCP, TLS and a Unix socket") {
  const pl::ScratchDirectory scratch;
  for (const std::string kind : {"tcp", "tls", "unix"}) {
    CAPTURE(kind);
    const Linked peers([&](pl::RuntimeOptions& options) {
      if (kind == "tls") options.tls.emplace();
      if (kind == "unix") options.listen = "unix:" + scratch.path(options.name);
      if (kind == "unix") options.secret.clear();
      if (options.name == "b") options.limits.staging_bytes = 4 * mib;
    });
    for (const std::uint64_t size : {0UL, 1UL, 64 * kib, 64 * kib + 1, 128 * kib, 9 * mib + 3}) {
      CHECK(arrives(peers.one, "a", peers.two, "b", size));
      CHECK(arrives(peers.two, "b", peers.one, "a", size));
    }
    const pl::Stats stats = peers.one.stats();
    const bool by_ucx = usual_route() == pl::Route::ucx && kind != "tls";
    CHECK((by_ucx                            ? stats.ucx_bytes
           : usual_route() == pl::Route::ipc ? stats.ipc_bytes
                                             : stats.tcp_bytes) == 2 * (256 * kib + 9 * mib + 5));
  }
}

TEST_CASE_FIXTURE(Linked,
                  "halves pair in order, views differ, and the work around them keeps its order") {
  const pl::Kernel number = compile(a, "number");
  const pl::Kernel verify = compile(b, "verify");
  constexpr std::size_t words = 30'000;
  std::vector<unsigned> indices(words / 100);
  std::iota(indices.rbegin(), indices.rend(), 0U);
  std::swap(indices[3], indices[70]);
  const pl::Buffer x = a.allocate(4 * words);
  const pl::Buffer y = b.allocate(x.size());
  const pl::Buffer wrong = upload(b, std::vector{0U});
  pl::Transfer last;
  for (unsigned round = 0; round < 40; ++round) {
    const auto view = [&](const pl::Buffer& all) {
      return round % 2 == 0 ? all : all.blocks(400, indices);
    };
    last = b.receive(1, view(y), from_a);
    b.launch(verify, {.block = 64}, pl::in(y), round, words, wrong);
    a.launch(number, {.block = 64}, pl::out(x), round, words);
    a.send(1, view(x), to_b);
  }
  CHECK(download<unsigned>(wrong)[0] == 0);
  CHECK(last.get().route == usual_route());
  CHECK((last.get().reason.find("TCP") != std::string::npos) == (usual_route() == pl::Route::tcp));
}

TEST_CASE_FIXTURE(Linked,
                  "either half may insist on tcp, beside transfers that take another route") {
  const Data data = noise(3 * mib, 1);
  const pl::Buffer x = upload(a, data);
  for (const std::uint64_t size : {10UL, data.size()}) {
    const std::optional<pl::Route> tcp = pl::Route::tcp;
    for (const auto& [by_send, by_receive] :
         {std::pair(tcp, std::optional<pl::Route>()), {{}, tcp}, {}}) {
      const pl::Buffer y = upload(b, repeated(size, 0));
      const pl::Transfer sent = a.send(1, x.slice(0, size), {.peer = "b", .route = by_send});
      const pl::Report report = b.receive(1, y, {.peer = "a", .route = by_receive}).get();
      CHECK(report.route == (by_send || by_receive ? pl::Route::tcp : usual_route()));
      CHECK((sent.get().route == report.route && sent.get().reason == report.reason));
      CHECK(holds(y, std::span(data).first(size)));
    }
  }
  CHECK_FAILS(one.copy(x.slice(0, 1), x.slice(1, 1), {.route = pl::Route::ipc}).get(), unavailable,
              "only to a peer");
}

TEST_CASE_FIXTURE(Linked, "a send waits for the kernel that writes its source") {
  REQUIRE(arrives(one, "a", two, "b"));
  Latch latch(a);
  const pl::Buffer x = upload(a, repeated(4, 1));
  const pl::Buffer y = upload(b, repeated(4, 0));
  latch.stall(x, 1);
  const pl::Transfer got = b.receive(1, y, from_a);
  a.send(1, x, to_b);
  CHECK_FALSE(got.wait_for(a_while));
  latch.open();
  CHECK(download<unsigned>(y)[0] == 0x01010102);
}

TEST_CASE_FIXTURE(Linked,
                  "slices of one allocation, and pinned memory, arrive each with its own bytes") {
  const Data data = noise(2 * mib, 1);
  const pl::Buffer x = upload(a, data);
  for (const std::uint64_t offset : {0UL, 700'001UL, mib + 5}) {
    const pl::Buffer y = b.allocate(300'000, {.pinned = offset == 0});
    a.send(offset, x.slice(offset, y.size()), to_b);
    b.receive(offset, y, from_a);
    CHECK(holds(y, std::span(data).subspan(offset, y.size())));
  }
}

TEST_CASE_FIXTURE(Linked, "a half that fails fails its partner, and pairs do not slip") {
  const pl::Buffer x = upload(a, repeated(12, 1));
  const pl::Buffer y = upload(b, repeated(16, 2));
  const pl::Buffer fits = y.slice(0, 12);
  SUBCASE("sizes") {
    const pl::Transfer sent = a.send(99, x, to_b);
    CHECK_FAILS(b.receive(99, y, from_a).get(), size_mismatch, "12", "16");
    CHECK_FAILS(sent.get(), size_mismatch, "12", "16");
  }
  SUBCASE("a cancelled send") {
    CHECK(a.send(99, x, to_b).cancel());
    one.send_message(0, {}, {.peer = "b"}).get();  // Else its eager bytes may still be received.
    CHECK_FAILS(b.receive(99, fits, from_a).get(), cancelled, "'a'");
  }
  SUBCASE("a receive that timed out") {
    CHECK_FAILS(b.receive(99, fits, {.peer = "a", .timeout = 1ms}).get(), timeout, "'a'");
    CHECK_FAILS(a.send(99, x, to_b).get(), timeout, "kept its turn");
  }
  SUBCASE("marked bytes") {
    a.receive(5, x).cancel();
    CHECK_FAILS(a.send(99, x, to_b).get(), dependency_failed);
    CHECK_FAILS(b.receive(99, fits, from_a).get(), dependency_failed, "cancelled");
  }
  SUBCASE("bytes that fail after the send") {
    const pl::Transfer never = a.receive(5, x);
    a.send(99, x, to_b);
    const pl::Transfer got = b.receive(99, fits, from_a);
    CHECK_FALSE(got.wait_for(a_while));
    never.cancel();
    CHECK_FAILS(got.get(), dependency_failed, "cancelled");
  }
  SUBCASE("a route that does not lead there") {
    a.send(99, x, {.peer = "b", .route = pl::Route::direct});
    CHECK_FAILS(b.receive(99, fits, from_a).get(), unavailable, "direct");
  }
  CHECK_FAILS(b.read(y).get(), dependency_failed);
  y.clear_failure();
  CHECK(holds(y, repeated(16, 2)));
  CHECK(arrives(one, "a", two, "b"));
}

TEST_CASE_FIXTURE(Linked, "forget drops the turns that either side keeps") {
  REQUIRE(arrives(one, "a", two, "b"));
  a.send(98, a.allocate(4), to_b).cancel();
  b.receive(99, b.allocate(4), from_a).cancel();
  one.send_message(0, {}, {.peer = "b"}).get();
  CHECK((one.stats().failed_turns == 1 && two.stats().failed_turns == 1));
  two.forget(98, "a");
  one.forget(99, "b");
  CHECK(eventually([&] { return one.stats().failed_turns + two.stats().failed_turns == 0; }));
  CHECK(arrives(one, "a", two, "b"));
  CHECK_FAILS(one.forget(1, "c"), not_found, "'c'");
}

TEST_CASE_FIXTURE(Linked,
                  "a half that waits for a peer holds back nothing else, and pending() tells why") {
  REQUIRE(arrives(one, "a", two, "b"));
  const pl::Transfer got = b.receive(7, b.allocate(4), from_a);
  b.trim();
  CHECK(arrives(one, "a", two, "b"));
  const std::vector<pl::Pending> waiting = two.pending();
  REQUIRE(waiting.size() == 1);
  CHECK((waiting[0].peer == "a" && waiting[0].id == 7 && waiting[0].side == pl::Side::receive));
  CHECK(waiting[0].waits_for == "a send of id 7 on 'a'");
  two.close();
  CHECK_FAILS(got.get(), shutting_down);
  CHECK_FAILS(b.receive(7, {}, from_a), invalid_argument);
  CHECK_FAILS(two.receive_message(1, {.peer = "a"}).get(), shutting_down);
  CHECK_FAILS(two.add_peer("c"), shutting_down);
}

TEST_CASE("unpaired sends of one id from two devices are ambiguous, and the second takes no turn") {
  const Linked peers(
      [](pl::RuntimeOptions& options) { options.devices.push_back(options.devices[0]); });
  const pl::Device other = peers.one.device(1);
  const pl::Transfer sent = peers.a.send(99, peers.a.allocate(4), to_b);
  CHECK_FAILS(other.send(99, other.allocate(4), to_b), invalid_argument, "device 0");
  peers.b.receive(99, peers.b.allocate(4), from_a);
  sent.get();
  CHECK(arrives(peers.one, "a", peers.two, "b"));
}

TEST_CASE("once a cancelled receive has settled, nothing more is written") {
  const Linked peers([](pl::RuntimeOptions& options) { options.limits.staging_bytes = mib; });
  const std::uint64_t size = static_cast<std::uint64_t>(scaled(64)) * mib;
  const pl::Buffer x = peers.a.allocate(size);
  const pl::Buffer y = peers.b.allocate(size, {.pinned = true});
  peers.a.fill(x, std::uint8_t{1});
  int cancelled = 0;
  for (int round = 0; round < 5; ++round) {
    const pl::Transfer sent = peers.a.send(1, x, to_b);
    const pl::Transfer got = peers.b.receive(1, y, from_a);
    got.wait_for(round * 4ms);
    cancelled += got.cancel() ? 1 : 0;
    REQUIRE(got.wait_for(test_timeout));
    std::fill(y.in_place().begin(), y.in_place().end(), std::byte{0x55});
    REQUIRE(sent.wait_for(test_timeout));
    CHECK(arrives(peers.one, "a", peers.two, "b"));
    CHECK(std::count(y.in_place().begin(), y.in_place().end(), std::byte{0x55}) ==
          static_cast<long>(size));
  }
  CHECK(cancelled > 0);
}

TEST_CASE_FIXTURE(Linked, "a receive into wrapped memory has settled when its cancel succeeds") {
  const std::uint64_t size = static_cast<std::uint64_t>(scaled(64)) * mib;
  const pl::Buffer x = a.allocate(size);
  const pl::Buffer memory = b.allocate(size);
  const pl::Buffer pages = b.wrap(memory.address(), size);
  for (int round = 0; round < 12; ++round) {
    const pl::Transfer got = b.receive(1, pages, from_a);
    const pl::Transfer sent = a.send(1, x, to_b);
    got.wait_for(round * 1ms);
    if (got.cancel()) CHECK(got.wait_for(0s));
    REQUIRE((sent.wait_for(test_timeout) && got.wait_for(test_timeout)));
  }
}

TEST_CASE_FIXTURE(Linked, "neither side succeeds before the bytes are in place") {
  Latch latch(b);
  const Data data = noise(mib, 1);
  const pl::Buffer x = upload(a, data);
  const pl::Buffer y = b.allocate(x.size());
  latch.stall(y.slice(mib - 4, 4));
  const pl::Transfer sent = a.send(1, x, to_b);
  const pl::Transfer got = b.receive(1, y, from_a);
  CHECK_FALSE((sent.wait_for(5 * a_while) || got.wait_for(0s)));
  latch.open();
  sent.get();
  CHECK(holds(y, data));
}

TEST_CASE("at the queue limit, a flood is slowed and not refused") {
  const Linked peers([](pl::RuntimeOptions& options) {
    options.limits.pending_operations = options.name == "a" ? 8 : 1000;
  });
  const pl::Buffer x = peers.a.allocate(64);
  const pl::Buffer y = peers.b.allocate(64 * 300);
  for (std::uint64_t i = 0; i < 300; ++i) peers.b.receive(1, y.slice(64 * i, 64), from_a);
  peers.one.send_message(0, {}, {.peer = "b"}).get();
  for (int i = 0; i < 300; ++i) peers.a.send(1, x, to_b);
  CHECK_NOTHROW(peers.a.sync());
  CHECK_NOTHROW(peers.b.sync());

  // With the queue stuck, only a send whose receive waits gets in.
  for (int i = 0; i < 8; ++i) peers.a.send(2, x, to_b);
  CHECK_FAILS(peers.a.send(3, x, to_b).get(), resource_limit);
  CHECK_FAILS(peers.b.receive(3, y.slice(0, 64), from_a).get(), resource_limit, "kept its turn");
  peers.b.receive(3, y.slice(0, 64), from_a);
  CHECK_NOTHROW(peers.a.send(3, x, to_b).get());
}

TEST_CASE("at the queue limit, a receive whose sender is held does not count as draining") {
  const Linked peers([](pl::RuntimeOptions& options) { options.limits.pending_operations = 4; });
  const pl::Buffer x = peers.a.allocate(4);
  const pl::Buffer y = peers.b.allocate(4);
  peers.a.receive(2, x, to_b);
  peers.a.send(1, x, to_b);
  const pl::Transfer got = peers.b.receive(1, y, from_a);
  peers.one.send_message(0, {}, {.peer = "b"}).get();
  for (int i = 0; i < 3; ++i) peers.b.fill(y, 0U);
  CHECK_FAILS(peers.b.fill(y, 0U).get(), resource_limit);
  CHECK_FALSE(got.wait_for(0s));
}

TEST_CASE("a send keeps its turn when the receiver's records of turns are full") {
  const Linked peers([](pl::RuntimeOptions& options) { options.limits.failed_turns = 2; });
  for (const std::uint64_t id : {7U, 8U}) peers.b.receive(id, peers.b.allocate(4), from_a).cancel();
  CHECK_FAILS(peers.b.receive(9, peers.b.allocate(4), from_a), resource_limit, "forget");
  for (const unsigned value : {1U, 2U}) peers.a.send(1, upload(peers.a, std::vector{value}), to_b);
  peers.one.send_message(0, {}, {.peer = "b"}).get();
  const pl::Buffer y = peers.b.allocate(4);
  peers.b.receive(1, y, from_a);
  CHECK(download<unsigned>(y)[0] == 1);
}

TEST_CASE("a send's failed turn counts against its sender alone, and none is dropped") {
  const Linked peers([](pl::RuntimeOptions& options) { options.limits.failed_turns = 20; });
  REQUIRE(arrives(peers.one, "a", peers.two, "b"));
  const pl::Buffer x = peers.a.allocate(4);
  const pl::Buffer y = peers.b.allocate(4);
  for (std::uint64_t id = 1000; id < 1020; ++id) peers.a.send(id, x, to_b).cancel();
  CHECK_FAILS(peers.a.send(1020, x, to_b), resource_limit, "forget");
  peers.one.forget(1000, "b");
  peers.one.send_message(0, {}, {.peer = "b"}).get();
  peers.a.send(1000, x, to_b).cancel();
  const pl::Transfer got = peers.b.receive(5, y, from_a);
  peers.one.forget(1000, "b");
  peers.a.send(5, x, to_b);
  CHECK_NOTHROW(got.get());
  for (std::uint64_t id = 1001; id < 1020; ++id)
    CHECK_FAILS(peers.b.receive(id, y, from_a).get(), cancelled);
  CHECK(eventually([&] { return peers.one.stats().failed_turns == 0; }));
}

TEST_CASE_FIXTURE(Linked, "the first cause of a failure survives any number of hops") {
  const pl::Buffer x = a.allocate(8);
  const pl::Buffer y = b.allocate(8);
  a.receive(9, x).cancel();
  pl::Transfer last;
  for (int hop = 0; hop < 50; ++hop) {
    a.send(1, x, to_b);
    b.receive(1, y, from_a);
    b.send(2, y, from_a);
    last = a.receive(2, x, to_b);
  }
  CHECK_FAILS(last.get(), dependency_failed, "on a, ", "receive 9", "was cancelled");
}

TEST_CASE_FIXTURE(Linked, "closing lets paired transfers and messages finish, and fails the rest") {
  const Data data = noise(8 * mib, 1);
  const pl::Buffer x = upload(a, data);
  const pl::Buffer y = b.allocate(x.size());
  REQUIRE(arrives(one, "a", two, "b"));
  const pl::Transfer got = b.receive(1, y, from_a);
  SUBCASE("the sender closes") {
    const pl::Transfer sent = a.send(1, x, to_b);
    const pl::Transfer unpaired = a.send(2, x, to_b);
    const auto told = one.send_message(1, noise(mib, 2), {.peer = "b"});
    one.close();
    CHECK_NOTHROW((sent.get(), told.get()));
    CHECK_FAILS(unpaired.get(), shutting_down);
    CHECK(holds(y, data));
    CHECK(equal(two.receive_message(1, {.peer = "a"}).get(), noise(mib, 2)));
  }
  SUBCASE("the receiver closes") {
    const auto read = b.read(y);
    const pl::Transfer sent = a.send(1, x, to_b);
    one.send_message(0, {}, {.peer = "b"}).get();
    two.close();
    CHECK(equal(read.get(), data));
    CHECK_NOTHROW(sent.get());
  }
}

TEST_CASE_FIXTURE(Linked, "element types and parts are compared between peers too") {
  const pl::Buffer x = upload(a, noise(24, 1));
  const pl::Buffer y = upload(b, repeated(24, 0));
  const auto exchange = [&](const Described& from, const Described& to) {
    const pl::Transfer sent = from.post(pl::Side::send, 1, to_b);
    const pl::Failure failure = pl::attempt([&] { to.post(pl::Side::receive, 1, from_a).get(); });
    CHECK((pl::attempt([&] { sent.get(); }) != nullptr) == (failure != nullptr));
    if (failure) pl::raise(failure);
  };
  CHECK_FAILS(exchange({x, bfloat16}, {y, float16}), invalid_argument, "bfloat16", "float16");
  CHECK_FAILS(exchange({{x.slice(0, 16), x.slice(16, 8)}}, {{y.slice(0, 8), y.slice(8, 16)}}),
              size_mismatch, "part 0");
  y.clear_failure();
  CHECK(holds(y, repeated(24, 0)));
  const auto tied = [](const pl::Buffer& all) {
    return Described({all.slice(0, 16), all.slice(16, 8), all.slice(0, 16)});
  };
  exchange(tied(x), tied(y));
  CHECK(holds(y, noise(24, 1)));
}

TEST_CASE("sizes on both sides of 2 GiB and 4 GiB arrive") {
  if (scaled(10) != 10 || rig().devices[0] != "host") return skip("one rig is enough");
  const Linked peers;
  const Data row = noise(mib + 1, 1);
  const pl::Buffer endless = upload(peers.a, row).strided({5000}, {0}, row.size());
  const pl::Buffer y = peers.b.allocate(4096 * mib + 1);
  for (const std::uint64_t size : {2048 * mib - 1, 2048 * mib + 1, 4096 * mib + 1}) {
    const std::uint64_t shift = size % 7;
    peers.a.send(1, endless.slice(shift, size), {.peer = "b"});
    peers.b.receive(1, y.slice(0, size), {.peer = "a"}).get();
    bool right = true;
    for (std::uint64_t at = 0, piece = 0; at < size; at += piece) {
      const std::uint64_t from = (at + shift) % row.size();
      piece = std::min(row.size() - from, size - at);
      right &= std::memcmp(&y.in_place()[at], &row[from], piece) == 0;
    }
    CHECK(right);
  }
}

TEST_CASE("a receive that is cancelled too late succeeds, as its send does") {
  const Linked peers;
  const pl::Buffer x = peers.a.allocate(0);
  const pl::Buffer y = peers.b.allocate(0);
  std::chrono::nanoseconds delay{};
  for (int round = 0; round < scaled(1500); ++round) {
    const pl::Transfer got = peers.b.receive(1, y, from_a);
    const pl::Transfer sent = peers.a.send(1, x, to_b);
    for (const auto end = std::chrono::steady_clock::now() + delay;
         std::chrono::steady_clock::now() < end;)
      std::this_thread::yield();
    const bool cancelled = got.cancel();
    // It homes in on the moment at which the transfer ends.
    delay = cancelled ? std::min<std::chrono::nanoseconds>(delay + delay / 8 + 1us, 2ms)
                      : delay - delay / 8;
    const std::string outcome = cancelled ? "" : "no error";
    REQUIRE(mismatch([&] { got.get(); }, pl::Errc::cancelled) == outcome);
    REQUIRE(mismatch([&] { sent.get(); }, pl::Errc::cancelled) == outcome);
  }
}

}  // namespace
