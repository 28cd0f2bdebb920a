// Runtimes whose peers are the ranks of one job.
#include <atomic>

#include "api/handles.hpp"
#include "net/crypto.hpp"
#include "runtime/local_service.hpp"
#include "runtime/rank_calls.hpp"
#include "tests/peers/support.hpp"

namespace {

using namespace test;

/// Its own secret is no other's, and it would wait for a lost peer longer than a test does.
struct JobRank {
  explicit JobRank(const std::string& name)
      : rt({.devices = {"host", "host"}, .name = name, .secret = name, .peer_timeout = 1000s}) {
    calls.expect_ranks();
    calls.listen("tcp://127.0.0.1:0");
  }

  pl::Runtime rt;
  pl::Device device = rt.device(0);
  pl::runtime::RankCalls& calls =
      dynamic_cast<pl::runtime::Hosting&>(pl::detail::Handles::service(rt)).ranks();
};

struct TwoRanks {
  TwoRanks() {
    const pl::net::KeyPair of_a;
    const pl::net::KeyPair of_b;
    a.calls.trust("b", of_a.secret_with(of_b.public_key()));
    b.calls.trust("a", of_b.secret_with(of_a.public_key()));
    b.calls.trust("c", of_b.secret_with(pl::net::KeyPair().public_key()));
  }

  JobRank a{"a"};
  JobRank b{"b"};
  const pl::TransferOptions with_a{.peer = "a", .timeout = pl::Timeout::unless_lost(pl::forever)};
  const pl::TransferOptions with_b{.peer = "b", .timeout = with_a.timeout};
};

TEST_CASE_FIXTURE(TwoRanks, "a rank that is lost stays lost, and so does one that refuses a call") {
  a.rt.add_peer("b", b.rt.address());
  b.rt.add_peer("a");
  REQUIRE(arrives(a.rt, "a", b.rt, "b"));
  const JobRank stranger("c");
  stranger.rt.add_peer("b", b.rt.address());
  CHECK_FAILS(stranger.device.send(1, stranger.device.allocate(1), with_b).get(), peer_lost,
              "secrets differ");

  b.rt.send_message(1, noise(9, 1), {.peer = "a"}).get();
  b.rt.close();
  REQUIRE(becomes(a.rt, "b", pl::PeerState::lost));
  JobRank again("b");
  again.calls.trust("a", "anew");
  a.calls.trust("b", "anew");
  again.rt.add_peer("a", a.rt.address());
  a.rt.add_peer("b", again.rt.address());
  CHECK_FAILS(a.device.send(1, a.device.allocate(1), with_b).get(), peer_lost, "'b' was lost");
  CHECK(equal(a.rt.receive_message(1, {.peer = "b"}).get(), noise(9, 1)));
  REQUIRE(eventually([&] { return !peer_of(again.rt, "a").reason.empty(); }));
  CHECK(peer_of(a.rt, "b").state == pl::PeerState::lost);
}

TEST_CASE_FIXTURE(TwoRanks, "a rank that has ended before its first call is lost at once") {
  const std::string address = b.rt.address();
  b.rt.close();
  a.rt.add_peer("b", address);
  CHECK_FAILS(a.device.receive(1, a.device.allocate(1), with_b).get(), peer_lost, "refused");
}

TEST_CASE_FIXTURE(TwoRanks,
                  "a watcher hears of the sends of its id, from any device, and of losses") {
  std::atomic<int> sends = 0;
  std::atomic<int> losses = 0;
  b.calls.watch(false, 5, [&](const std::string& peer, const pl::Failure& loss) {
    if (peer == "a") ++(loss ? losses : sends);
  });
  a.rt.add_peer("b");
  a.device.send(4, a.device.allocate(1), with_b);
  for (const unsigned index : {0U, 1U})
    a.rt.device(index).send(5, a.rt.device(index).allocate(noise(9, index)), with_b);
  a.rt.add_peer("b", b.rt.address());
  REQUIRE(eventually([&] { return sends == 2; }));
  CHECK(b.calls.senders(false, 5) == std::vector<std::string>{"a"});
  CHECK(b.calls.senders(true, 5).empty());
  const pl::Buffer got = b.device.allocate(9);
  for (const unsigned index : {0U, 1U}) {
    b.device.receive(5, got, with_a).get();
    CHECK(equal(b.device.read(got).get(), noise(9, index)));
  }
  a.rt.close();
  CHECK(eventually([&] { return losses == 1; }));
  b.rt.close();
  CHECK(sends == 2);
}

TEST_CASE_FIXTURE(TwoRanks, "a timeout may start late, and a range of ids may be given up") {
  a.rt.add_peer("b", b.rt.address());
  const auto receive = [&](std::uint64_t id, const std::string& peer) {
    return a.device.receive(id, a.device.allocate(1), {.peer = peer, .timeout = pl::forever});
  };
  const pl::Failure cause = pl::make_failure(pl::Errc::cancelled, "the group has ended");
  for (const char* peer : {"b", ""}) {
    const pl::Transfer late = receive(1, peer);
    a.calls.expire_in(pl::detail::Handles::completion(late), 1ms);
    CHECK_FAILS(late.get(), timeout);
  }
  const std::vector halves{receive(9, "b"), receive(10, "b"), receive(19, ""), receive(20, "b")};
  a.calls.abandon({10, 20}, "b", cause, false);
  CHECK_FAILS(halves[1].get(), cancelled, "group has ended");
  CHECK_FALSE(halves[2].wait_for(0s));
  a.calls.abandon({10, 20}, "", cause, true);
  CHECK(halves[2].wait_for(0s));
  CHECK_FALSE((halves[0].wait_for(0s) || halves[3].wait_for(0s)));
}

}  // namespace
