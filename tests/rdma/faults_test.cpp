// A fabric that stalls, fails or spoils what it carries.
#include <sys/mman.h>

#include <cstring>
#include <random>

#include "base/environment.hpp"
#include "tests/rdma/support.hpp"

namespace test::faults {
namespace {

/// Whether the adapter comes to be asked for that buffer.
bool is_being_read(const pl::Buffer& all) {
  return eventually([&] { return bytes_within(tap::take_log(), all) > 0; });
}

bool is_probe(const tap::Read& read) { return read.to.size() == 256 * kib; }

/// Memory whose use after its end is a fault.
struct Pages {
  static constexpr std::uint64_t size = 4 * mib;

  Pages() = default;
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() { munmap(start, size); }

  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
};

TEST_CASE("a half that is read in place stops on a stalled fabric, and the others go on") {
  for (const bool stops_send : {false, true}) {
    CAPTURE(stops_send);
    OnUcx peers;
    const Pages pages;
    const Data data = noise(2 * mib, 1);
    const pl::Buffer other = peers.b.allocate(data.size());
    const pl::Buffer x =
        stops_send ? peers.a.wrap(pages.start, Pages::size) : peers.a.allocate(Pages::size);
    const pl::Buffer y =
        stops_send ? peers.b.allocate(Pages::size) : peers.b.wrap(pages.start, Pages::size);
    peers.a.write(x, noise(x.size(), 2)).get();
    tap::set({.is_stalled = true});
    peers.a.send(2, upload(peers.a, data), to_b);
    const pl::Transfer bystander = peers.b.receive(2, other, from_a);
    REQUIRE(is_being_read(other));
    const pl::Transfer sent = peers.a.send(1, x, to_b);
    const pl::Transfer received = peers.b.receive(1, y, from_a);
    REQUIRE(is_being_read(y));

    const pl::Transfer& stopped = stops_send ? sent : received;
    CHECK(stopped.cancel());
    CHECK_FAILS(stopped.get(), cancelled);
    std::memset(pages.start, 7, Pages::size);
    tap::take_log();
    if (stops_send) mprotect(pages.start, Pages::size, PROT_NONE);
    tap::set({});
    CHECK_FAILS((stops_send ? received : sent).get(), cancelled);
    CHECK(bystander.get().route == pl::Route::ucx);
    CHECK(holds(other, data));
    CHECK(peers.moves(peers.a.allocate(mib), peers.b.allocate(mib)));
    if (stops_send) continue;  // Until it hears of that, its receiver may ask the closed link.
    CHECK(bytes_within(tap::take_log(), y) == 0);
    CHECK(std::memcmp(pages.start, repeated(y.size(), 7).data(), y.size()) == 0);
  }
}

// PEERLANE_TEST_KILLS sets how many rounds.
TEST_CASE_FIXTURE(OnUcx, "halves that are cancelled at random moments harm no other") {
  const int rounds = std::stoi(pl::environment("PEERLANE_TEST_KILLS", "8"));
  std::mt19937 random(1);
  const Data data = noise(Pages::size, 1);
  const pl::Buffer x = upload(b, data);
  const pl::Buffer y = a.allocate(x.size());
  for (int round = 0; round < rounds; ++round) {
    const Pages source;
    const Pages target;
    std::memcpy(source.start, data.data(), data.size());
    a.fill(y, std::uint8_t{0});
    b.send(2, x, from_a);
    const pl::Transfer bystander = a.receive(2, y, to_b);
    const std::array halves{a.send(1, a.wrap(source.start, Pages::size), to_b),
                            b.receive(1, b.wrap(target.start, Pages::size), from_a)};
    std::this_thread::sleep_for(random() % 3000 * 1us);
    tap::set({.is_stalled = random() % 4 != 0});
    const std::size_t side = random() % 2;
    halves[side].cancel();
    REQUIRE(halves[side].wait_for(test_timeout));
    if (side == 0) mprotect(source.start, Pages::size, PROT_NONE);
    const bool has_failed = side == 1 && pl::attempt([&] { halves[1].get(); });
    if (has_failed) mprotect(target.start, Pages::size, PROT_NONE);
    tap::set({});
    REQUIRE(halves[1 - side].wait_for(test_timeout));
    if (!pl::attempt([&] { halves[1].get(); }))
      CHECK(std::memcmp(target.start, data.data(), data.size()) == 0);
    if (round % 2 == 0) continue;  // So the next one may meet a link that is being set up.
    CHECK(bystander.get().route == pl::Route::ucx);
    CHECK(holds(y, data));
  }
}

TEST_CASE_FIXTURE(OnUcx, "a withdrawal stops the reads of a stalled fabric") {
  const Pages pages;
  const pl::Exposure exposure = two.expose("x", b.wrap(pages.start, Pages::size));
  const pl::Remote remote = one.remote("b", "x").get();
  const pl::Buffer y = a.allocate(Pages::size);
  tap::set({.is_stalled = true});
  const pl::Transfer got = a.get(remote, y);
  REQUIRE(is_being_read(y));
  exposure.withdraw().get();
  mprotect(pages.start, Pages::size, PROT_NONE);
  tap::set({});
  CHECK_FAILS(got.get(), not_found);
  CHECK(arrives(two, "b", one, "a", mib, pl::Route::ucx));
}

TEST_CASE_FIXTURE(OnUcx, "a read that fails once is made again, and costs no transfer") {
  const pl::Buffer x = a.allocate(6 * mib);
  const pl::Buffer y = b.allocate(x.size());
  for (const bool is_staged : {false, true}) {
    int reads = 0;
    tap::set({.fate = [&](const tap::Read&) {
      return ++reads == 2 ? tap::Fate::fails : tap::Fate::passes;
    }});
    CHECK((is_staged ? moves(comb(x), comb(y)) : moves(x, y)));
    tap::set({});
    CHECK(reads > 2);
  }
}

TEST_CASE_FIXTURE(OnUcx, "reads that keep failing cost their transfers, and the route comes back") {
  const pl::Buffer x = a.allocate(3 * mib);
  const pl::Buffer y = b.allocate(x.size());
  tap::set({.fate = [](const tap::Read& read) {
    return is_probe(read) ? tap::Fate::passes : tap::Fate::fails;
  }});
  const std::string said = stderr_of([&] {
    const pl::Transfer sent = a.send(1, x, to_b);
    CHECK_FAILS(b.receive(1, y, from_a).get(), unavailable, "an RDMA read failed");
    CHECK_FAILS(sent.get(), unavailable, "an RDMA read failed");
    CHECK(peer_of(two, "a").route == pl::Route::tcp);
    CHECK(moves(x, y, pl::Route::tcp));
  });
  CHECK(report.reason.find("will be tried again") != std::string::npos);
  CHECK(said.find("UCX does not work with") != std::string::npos);
  tap::set({});
  CHECK(eventually([&] {
    std::this_thread::sleep_for(50ms);
    return moves(x.slice(0, 100), y.slice(0, 100));
  }));
  CHECK(peer_of(two, "a").route == pl::Route::ucx);
  CHECK(moves(x, y));
}

TEST_CASE("a probe that fails or has wrong bytes leaves the sockets, and the report says which") {
  const Setting quiet("PEERLANE_LOG", "off");
  for (const tap::Fate fate : {tap::Fate::fails, tap::Fate::is_spoilt}) {
    const Linked peers;
    tap::set({.fate = [fate](const tap::Read&) { return fate; }});
    const pl::Transfer sent = peers.a.send(1, upload(peers.a, noise(100, 1)), to_b);
    const pl::Buffer y = peers.b.allocate(100);
    for (const pl::Report& report : {peers.b.receive(1, y, from_a).get(), sent.get()}) {
      CHECK(report.route == pl::Route::tcp);
      CHECK(report.reason.find(fate == tap::Fate::fails ? "UCX has failed" : "wrong bytes") !=
            std::string::npos);
    }
    CHECK(holds(y, noise(100, 1)));
    tap::set({});
  }
}

TEST_CASE_FIXTURE(OnUcx, "staging that cannot be registered fails one transfer, and no more") {
  const Setting quiet("PEERLANE_LOG", "off");
  const pl::Buffer x = comb(a.allocate(mib));
  const pl::Buffer y = b.allocate(x.size());
  tap::set({.refuses = [](pl::Extent) { return true; }});
  const pl::Transfer sent = a.send(1, x, to_b);
  CHECK_FAILS(b.receive(1, y, from_a).get(), unavailable, "ulimit -l");
  CHECK_FAILS(sent.get(), unavailable, "ulimit -l");
  CHECK(moves(x, y, pl::Route::tcp));
}

}  // namespace
}  // namespace test::faults
