// Sends and receives with a peer, in the application's CUDA graphs.
#include <csignal>
#include <future>

#include "client/remote_service.hpp"
#include "tests/peers/partner.hpp"
#include "tests/support/capturer.hpp"

namespace test::capture {
namespace {

enum MessageId : std::uint64_t { command_id = 1, answer_id };

struct Command {
  enum Kind : std::uint64_t { capture, replay, destroy };

  Kind kind = capture;
  std::uint64_t count = 0;  ///< Of numbers, or of replays.
  bool receives_first = false;
  bool waits_for_send_first = false;
};

/// Each replay sends numbers that are one higher than the last, and counts those that it gets and
/// that are not the same.
class Exchanger : public Capturer {
 public:
  Exchanger(const pl::Device& on, std::string peer) : Capturer(on), peer_(std::move(peer)) {}

  void build(const Command& how, pl::Timeout timeout = test_timeout) {
    const std::size_t count = how.count;
    const pl::Buffer out = device.allocate(4 * count);
    const Bytes in(device, Memory::owned, 4 * count);
    const pl::Shape wide{.grid = is_simulated() ? 1 : 1024, .block = 32, .stream = stream};
    device.launch(number_, wide, out, 0U, count);
    graph = capture([&] {
      device.launch(add_, wide, out, 1U, count);
      pl::Transfer got;
      if (how.receives_first) got = device.receive(1, in.buffer, with(peer_, timeout));
      const pl::Transfer sent = device.send(1, out, with(peer_, timeout));
      if (!how.receives_first) got = device.receive(1, in.buffer, with(peer_, timeout));
      (how.waits_for_send_first ? sent : got).enqueue_wait(stream);
      (how.waits_for_send_first ? got : sent).enqueue_wait(stream);
      device.launch(compare_, wide, in.buffer, out, count, tally_);
    });
    memory_.push_back(in.memory);  // A free would wait for parked replays.
  }

  /// The replays that have ended, and the numbers that were wrong.
  [[nodiscard]] std::string tally() const {
    const std::vector<unsigned> both = read<unsigned>(tally_);
    return fmt::format("{} replays, {} wrong", both[0], both[1]);
  }

 private:
  const std::string peer_;
  const pl::Kernel number_ = compile(device, "number");
  const pl::Kernel add_ = compile(device, "add");
  const pl::Kernel compare_ = device.compile({.source = R"(
    __global__ void compare(const unsigned* x, const unsigned* y, size_t count, unsigned* tally) {
      const size_t first = blockIdx.x * blockDim.x + threadIdx.x;
      if (first == 0) atomicAdd(tally, 1U);
      for (size_t i = first; i < count; i += gridDim.x * blockDim.x)
        if (x[i] != y[i]) atomicAdd(tally + 1, 1U);
    })",
                                              .entry = "compare"});
  const pl::Buffer tally_ = upload(device, std::vector(2, 0U));
  std::vector<std::shared_ptr<void>> memory_;

 public:
  Captured graph;
};

struct Ranks : Parent {
  Ranks() : Parent{pl::Runtime(options(test_timeout))} {}

  void tell(const Command& command) const {
    rt.send_message(command_id, std::as_bytes(std::span(&command, 1)), {.peer = "b"});
  }
  [[nodiscard]] std::string answer() const {
    const pl::Bytes text =
        rt.receive_message(answer_id, {.peer = "b", .timeout = test_timeout}).get();
    return {reinterpret_cast<const char*>(text.data()), text.size()};
  }
  [[nodiscard]] std::string ask(const Command& command) const { return tell(command), answer(); }

  std::unique_ptr<Child> child = start("b", "replayer");
  Exchanger own{device, "b"};
};

TEST_CASE_FIXTURE(Ranks, "two processes that each capture a send and a receive, in any order") {
  if (!can_capture()) return;
  const unsigned replays = is_simulated() ? 3 : 40;
  unsigned total = 0;
  for (unsigned bits = 0; bits < 12; ++bits) {
    CAPTURE(bits);
    const std::uint64_t count = bits % 5 != 0 ? 100 : is_simulated() ? 20'001 : 3'000'001;
    const Command mine{Command::capture, count, (bits & 1) != 0, (bits & 2) != 0};
    tell({Command::capture, count, bits % 3 == 0, bits % 3 == 1});
    if (bits / 4 == 0) REQUIRE(answer() == "done");  // It is first; or both are at once.
    own.build(mine);
    if (bits / 4 != 0) REQUIRE(answer() == "done");
    tell({Command::replay, replays});
    own.run(own.graph, replays);
    const std::string expected = fmt::format("{} replays, 0 wrong", total += replays);
    CHECK(own.tally() == expected);
    CHECK(answer() == expected);
  }
}

TEST_CASE_FIXTURE(Ranks, "a rank may replay, and sit in a load, before its partner has captured") {
  if (!can_capture()) return;
  const app::Context context(shared_gpu(device));
  const app::Code code = app::build(context.gpu(), kernel_text, "add");
  own.build({Command::capture, 1000});
  own.replay(own.graph, 2);
  REQUIRE(Capturer::parks(rt));
  CHECK(rt.pending().front().waits_for == "the capture of the receive of id 1 on 'b'");
  const auto later = std::async(std::launch::async, [&] {
    std::this_thread::sleep_for(a_while);
    tell({Command::capture, 1000});
    tell({Command::replay, 2});
  });
  app::load(code);
  own.synchronise();
  device.sync();
  CHECK(own.tally() == "2 replays, 0 wrong");
}

TEST_CASE_FIXTURE(Ranks, "the host releases a parked replay, with no call of the driver's") {
  if (!can_capture()) return;
  const app::Context context(shared_gpu(device));
  const app::Code code = app::build(context.gpu(), kernel_text, "add");
  REQUIRE(ask({Command::capture, 1000}) == "done");
  pl::Errc expected = pl::Errc::timeout;
  std::function<void()> mishap;
  SUBCASE("the peer is paused") {
    child->pause();
    mishap = [] {};
  }
  SUBCASE("the peer is killed") {
    expected = pl::Errc::peer_lost;
    mishap = [&] { child->signal(SIGKILL); };
  }
  SUBCASE("its graph is destroyed") {
    expected = pl::Errc::cancelled;
    mishap = [&] { tell({Command::destroy}); };
  }
  own.build({Command::capture, 1000}, expected == pl::Errc::timeout ? 50ms : test_timeout);
  own.replay(own.graph, 3);
  const auto later = std::async(std::launch::async, [&] {
    std::this_thread::sleep_for(a_while);
    mishap();
  });
  app::load(code);
  own.synchronise();
  CHECK(mismatch([&] { device.sync(); }, expected, {"captured", "'b'"}) == "");
  CHECK(mismatch([&] { own.run(own.graph); }, expected) == "");
  if (expected != pl::Errc::timeout) return;

  // The other side fails too, and the next graphs are a pair again.
  child->signal(SIGCONT);
  CHECK(ask({Command::replay, 2}).find("timed out") != std::string::npos);
  REQUIRE(ask({Command::capture, 1000}) == "done");
  own.build({Command::capture, 1000});
  const std::string before = own.tally();
  tell({Command::replay, 2});
  own.run(own.graph, 2);
  CHECK(own.tally() == "6" + before.substr(1));
}

struct Neighbours : Linked {
  using Linked::Linked;

  Capturer first{a};
  Capturer second{b};
  pl::Buffer x = upload(a, noise(1000, 1));
  pl::Buffer y = upload(b, noise(1000, 2));
};

TEST_CASE_FIXTURE(Neighbours, "a captured half and a peer's eager one both fail") {
  if (!can_capture()) return;
  for (unsigned bits = 0; bits < 4; ++bits) {
    CAPTURE(bits);
    const bool sends = (bits & 1) != 0;
    const pl::Buffer z = upload(b, noise(1000, 3));
    const auto post = [&] { return sends ? b.receive(1, z, from_a) : b.send(1, z, from_a); };
    pl::Transfer eager = bits < 2 ? post() : pl::Transfer();
    const Captured graph = first.capture([&] {
      (sends ? a.send(1, x, first.with("b")) : a.receive(1, x, first.with("b")))
          .enqueue_wait(first.stream);
    });
    if (bits >= 2) eager = post();
    CHECK_FAILS(eager.get(), invalid_argument, "capture both or neither");
    CHECK_FAILS(first.run(graph), invalid_argument, "capture both or neither");
    CHECK(first.read(x) == noise(1000, 1));
  }
  a.send(1, x, to_b);
  b.receive(1, y, from_a);
  CHECK(holds(y, noise(1000, 1)));
}

TEST_CASE_FIXTURE(Neighbours, "captured halves of different sizes fail, and write nothing") {
  if (!can_capture()) return;
  const Captured sends = first.capture([&] { a.send(1, x.slice(0, 8), first.with("b")); });
  const Captured receives = second.capture([&] {
    CHECK_FAILS(b.receive(1, y, second.with("a")).wait_on(second.stream), size_mismatch);
  });
  CHECK_FAILS(first.run(sends), size_mismatch);
  CHECK_FAILS(second.run(receives), size_mismatch);
  CHECK(second.read(y) == noise(1000, 2));
}

TEST_CASE_FIXTURE(Neighbours, "an eager send behind a replay that fails passes nothing on") {
  if (!can_capture()) return;
  const Captured receives =
      first.capture([&] { a.receive(1, x, first.with("b")).wait_on(first.stream); });
  Captured sends = second.capture([&] { b.send(1, y, second.with("a")); });
  const pl::Buffer z = b.allocate(1000);
  // The first transfer probes the way, and that would lie behind the replay.
  a.send(2, x, first.with("b"));
  b.receive(2, z, from_a).get();
  first.replay(receives);
  const pl::Transfer sent = a.send(2, x, first.with("b"));
  const pl::Transfer passed_on = b.receive(2, z, from_a);
  sends = {};
  CHECK_FAILS(sent.get(), dependency_failed, "a CUDA graph that failed");
  CHECK_FAILS(passed_on.get(), dependency_failed);
  CHECK_FAILS(a.sync(), cancelled);
}

TEST_CASE_FIXTURE(Neighbours, "a runtime's status shows a replay that waits") {
  if (!can_capture()) return;
  const Captured receives =
      first.capture([&] { a.receive(1, x, first.with("b")).wait_on(first.stream); });
  Captured sends = second.capture([&] { b.send(1, y, second.with("a")); });
  first.replay(receives);
  REQUIRE(Capturer::parks(one));
  const std::string status =
      pl::client::fetch_status(one.address(), {.secret = peer_options("a").secret});
  for (const char* part : {R"("pending_operations":1,)", R"("captured receive 1 from 'b'")",
                           R"("side":"receive","id":1,"peer":"b")", R"("unpaired":true)"})
    CHECK_MESSAGE(status.find(part) != std::string::npos, status);
  sends = {};
  first.synchronise();
}

TEST_CASE("what a replay has sent is received after the sender has gone") {
  if (!can_capture()) return;
  for (const bool sender_is_early : {true, false}) {
    Neighbours s;
    const auto send = [&] { return s.first.capture([&] { s.a.send(1, s.x, s.first.with("b")); }); };
    Captured sends = sender_is_early ? send() : Captured();
    const Captured receives =
        s.second.capture([&] { s.b.receive(1, s.y, s.second.with("a")).wait_on(s.second.stream); });
    if (!sender_is_early) sends = send();
    s.first.run(sends);
    sends = {};
    // This one's stage must not be that of the last.
    s.first.write(s.x, noise(1000, 4));
    sends = s.first.capture([&] { s.a.send(2, s.x, s.first.with("b")); });
    const Captured others = s.second.capture([&] { s.b.receive(2, s.y, s.second.with("a")); });
    s.first.run(sends);
    sends = {};
    s.one.close();
    REQUIRE(becomes(s.two, "a", pl::PeerState::lost));
    s.second.run(receives);
    CHECK(s.second.read(s.y) == noise(1000, 1));
    CHECK_FAILS(s.second.run(receives), cancelled, "destroyed");
  }
}

TEST_CASE("repeated captures with a peer leave nothing behind") {
  if (!can_capture()) return;
  constexpr std::uint64_t size = 256 * kib;
  // Three stages fill the pool, and each side's is free only once the other has let go.
  const Neighbours s(
      [](pl::RuntimeOptions& options) { options.limits.device_pool_bytes = 2 * mib; });
  const Bytes from(s.a, Memory::unowned, 2 * size + 1);
  const Bytes to(s.b, Memory::unowned, 2 * size + 1);
  std::size_t descriptors = 0;
  for (unsigned round = 0; round < 10; ++round) {
    Captured sends;
    const auto send = [&] {
      sends = s.first.capture([&] {
        CHECK(eventually(
            [&] { return !pl::attempt([&] { s.a.send(1, from.buffer, s.first.with("b")); }); }));
      });
    };
    if (round % 2 == 0) send();
    const Captured receives = s.second.capture([&] {
      CHECK(eventually([&] {
        return !pl::attempt(
            [&] { s.b.receive(1, to.buffer, s.second.with("a")).wait_on(s.second.stream); });
      }));
    });
    if (round % 2 != 0) send();
    s.first.write(from.buffer.slice(size, 8), noise(8, round));
    s.first.run(sends);
    s.second.run(receives);
    CHECK(s.second.read(to.buffer.slice(size, 8)) == noise(8, round));
    if (round == 3) descriptors = count_own("fd");
  }
  CHECK(eventually([&] { return count_own("fd") <= descriptors; }));
  CHECK(eventually([&] {
    s.a.trim();
    s.b.trim();
    return s.one.stats().ipc_mappings + s.two.stats().ipc_mappings == 0;
  }));
}

TEST_CASE_FIXTURE(Neighbours, "past 4,096 captured halves with one peer, the next is refused") {
  if (!can_capture()) return;
  const pl::Buffer nothing = x.slice(0, 0);
  for (const unsigned count : {4096U, 1U}) {
    const Captured graph = first.capture([&] {
      for (unsigned i = 0; i < count; ++i) a.receive(1, nothing, first.with("b"));
      if (count > 1) CHECK_FAILS(a.receive(1, nothing, first.with("b")), resource_limit, "4096");
    });
  }
}

TEST_CASE("a half is refused where only sockets lead to the peer, and takes no turn") {
  if (!can_capture()) return;
  const Neighbours s([](pl::RuntimeOptions& options) { options.limits.ipc_mappings = 0; });
  s.one.add_peer("away");
  const Captured graph = s.first.capture([&] {
    CHECK_FAILS(s.a.send(1, s.x, s.first.with("b")), invalid_argument, "only the route ipc");
    CHECK_FAILS(s.a.send(1, s.x, s.first.with("away", 5ms)), timeout, "needs a connection");
  });
  s.a.send(1, s.x, to_b);
  s.b.receive(1, s.y, from_a);
  CHECK(holds(s.y, noise(1000, 1)));
}

}  // namespace
}  // namespace test::capture

void test::replay_exchanges(const pl::Runtime& rt) {
  using capture::Command;
  capture::Exchanger own(rt.device(0), "a");
  while (true) {
    const Command command =
        rt.receive_message(capture::command_id, {.peer = "a"}).get().as<Command>()[0];
    std::string answer = "done";
    const pl::Failure failure = pl::attempt([&] {
      if (command.kind == Command::capture) return own.build(command);
      if (command.kind == Command::destroy) return void(own.graph = {});
      own.run(own.graph, static_cast<unsigned>(command.count));
      answer = own.tally();
    });
    if (failure) answer = failure->what();
    rt.send_message(capture::answer_id, std::as_bytes(std::span(answer)), {.peer = "a"});
  }
}
