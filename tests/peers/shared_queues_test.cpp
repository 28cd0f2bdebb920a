// Steps and waiters that lie behind each other, or behind the application's work. Both runtimes are
// in this process, on simulated GPUs.
#include <future>
#include <thread>

#include "base/environment.hpp"
#include "tests/peers/partner.hpp"

namespace test::shared_queues {
namespace {

/// Blocks the hardware queue of a stream for as long as it lives.
class Stall {
 public:
  Stall(const pl::Device& device, const app::Kernel& kernel, void* stream)
      : flag_(device.allocate(64, {.pinned = true})), stream_(stream) {
    word() = 0;
    for (int i = 0; i < 2; ++i)
      kernel.launch(stream, 1, flag_.address(), flag_.address(), 0U, std::size_t{0});
  }
  Stall(const Stall&) = delete;
  Stall& operator=(const Stall&) = delete;
  ~Stall() {
    word() = 1;
    app::synchronise(stream_);
  }

 private:
  [[nodiscard]] std::atomic_ref<unsigned> word() const {
    return std::atomic_ref(*static_cast<unsigned*>(flag_.address()));
  }

  pl::Buffer flag_;
  void* stream_;
};

bool is_apt() {
  if (!is_simulated()) skip("it needs two GPUs whose queues it can fill");
  return is_simulated();
}

/// Enough that one shares its queue with each of peerlane's.
std::vector<app::Handle> many_streams() {
  std::vector<app::Handle> streams(8);
  for (app::Handle& each : streams) each = app::make_stream();
  return streams;
}

void await_offer(const Linked& s) {
  s.one.send_message(0, {}, {.peer = "b"});
  s.two.receive_message(0, {.peer = "a"}).get();
}

TEST_CASE_FIXTURE(Linked, "a receive that is cancelled before its step leaves other tables alone") {
  if (!is_apt()) return;
  constexpr std::uint64_t count = 1024;
  const Host host(b);
  const app::Kernel kernel(*host.context, kernel_text, "stall");
  REQUIRE(arrives(one, "a", two, "b"));
  const pl::Buffer x = upload(a, noise(count, 1));
  const pl::Buffer y = b.allocate(count);
  const pl::Buffer source = upload(b, noise(count, 2));
  const pl::Buffer target = b.allocate(count);
  b.sync();  // Or the upload could lie behind a stall.
  std::vector<std::uint64_t> mine(count);
  std::vector<std::uint64_t> others(count);
  Data expected = noise(count, 2);
  for (std::uint64_t i = 0; i < count; ++i) {
    mine[i] = i * 7 % count;
    others[i] = i * 13 % count;
    expected[i] = noise(count, 2)[others[i]];
  }
  for (const app::Handle& stream : many_streams()) {
    const pl::Buffer other = source.blocks(1, others);
    (void)b.send(2, other).cancel();  // That pins its table.
    two.forget(2);
    a.send(1, x, to_b);
    await_offer(*this);
    {
      const Stall stall(b, kernel, stream.get());
      {
        const pl::Transfer got = b.receive(1, y.blocks(1, mine), from_a);
        if (got.wait_for(100ms)) continue;
        (void)got.cancel();
        REQUIRE(got.wait_for(test_timeout));
      }
      y.clear_failure();
      (void)mismatch([&] { b.sync(); }, pl::Errc::cancelled);
      (void)two.copy(other, target).wait_for(200ms);
    }
    std::this_thread::sleep_for(50ms);
    two.copy(other, target).get();
    CHECK(holds(target, expected));
  }
}

TEST_CASE_FIXTURE(Linked,
                  "a receive that is cancelled in a flood settles, though its step is stuck") {
  if (!is_apt()) return;
  constexpr std::uint64_t count = 40;
  const Host host(b);
  const app::Kernel kernel(*host.context, kernel_text, "stall");
  const pl::Buffer x = upload(a, noise(64, 1));
  const pl::Buffer y = b.allocate(64 * count);
  for (std::uint64_t i = 0; i <= count; ++i) a.send(1, x, to_b);
  await_offer(*this);
  b.receive(1, y.slice(0, 64), from_a).get();
  const Stall stall(b, kernel, host.own_stream.get());
  b.receive(1, y.slice(0, 64), from_a);
  for (std::uint64_t i = 1; i < count; ++i) {
    const pl::Transfer got = b.receive(1, y.slice(64 * i, 64), from_a);
    (void)got.cancel();
    REQUIRE(got.wait_for(test_timeout));
  }
}

TEST_CASE_FIXTURE(Linked, "a copy that is due gets through when all steps are reserved") {
  if (!is_apt()) return;
  constexpr std::uint64_t count = 300;
  const Host host(a);
  REQUIRE((arrives(one, "a", two, "b") && arrives(two, "b", one, "a")));
  const pl::Buffer x = upload(a, noise(64, 1));
  const pl::Buffer y = b.allocate(64 * count);
  const pl::Buffer reply = upload(b, noise(64, 2));
  a.sync();
  const pl::TransferOptions behind{.stream = host.stream(), .peer = "b"};
  a.receive(1, a.allocate(64), behind).enqueue_wait(host.stream());
  for (std::uint64_t i = 0; i < count; ++i) a.send(2, x, behind);
  await_offer(*this);
  for (std::uint64_t i = 0; i < count; ++i) b.receive(2, y.slice(64 * i, 64), from_a);
  b.send(1, reply, from_a).get();
  CHECK(holds(y.slice(64 * (count - 1), 64), noise(64, 1)));
  host.synchronise();
}

TEST_CASE_FIXTURE(Linked, "a stream that waits for a send holds back nothing that the send needs") {
  if (!is_apt()) return;
  const Host host(a);
  const pl::Buffer in = a.allocate(64);
  const pl::Buffer out = a.allocate(128);
  const pl::Buffer y = b.allocate(128);
  for (std::uint8_t turn = 0; const app::Handle& stream : many_streams()) {
    Data data = noise(64, ++turn);
    const pl::Buffer x = upload(b, data);
    a.receive(1, in, to_b);
    one.copy(in, out.slice(0, 64));
    // A fill cannot take a step, so the call waits until it has been issued.
    const bool fills = turn % 2 == 0;
    if (fills) a.fill(in, turn);
    one.copy(in, out.slice(64, 64));
    const pl::Transfer sent = a.send(2, out, to_b);
    const auto partner = [&] {
      if (fills) std::this_thread::sleep_for(20ms);
      b.send(1, x, from_a);
      b.receive(2, y, from_a);
    };
    auto later = std::async(fills ? std::launch::async : std::launch::deferred, partner);
    sent.enqueue_wait(stream.get());
    later.get();
    sent.get();
    CHECK(holds(y.slice(0, 64), data));
    CHECK(holds(y.slice(64, 64), fills ? repeated(64, turn) : data));
    app::synchronise(stream.get());
  }
}

TEST_CASE_FIXTURE(Linked, "the first transfer between two GPUs is probed while a stream waits") {
  if (!is_apt()) return;
  const Host host(a);
  const pl::Buffer x = upload(a, noise(64, 1));
  const pl::Buffer y = b.allocate(64);
  const pl::Buffer back = a.allocate(64);
  a.sync();
  await_offer(*this);
  const pl::Transfer got = b.receive(1, y, from_a);
  const pl::Transfer reply = a.receive(2, back, to_b);
  const std::vector<app::Handle> streams = many_streams();
  for (const app::Handle& stream : streams) reply.enqueue_wait(stream.get());
  two.send_message(1, {}, {.peer = "a"}).get();
  a.send(1, x, to_b);
  CHECK(got.get().route == pl::Route::ipc);
  b.send(2, y, from_a);
  CHECK(holds(back, noise(64, 1)));
  for (const app::Handle& stream : streams) app::synchronise(stream.get());
}

TEST_CASE_FIXTURE(Linked, "a small send whose copy engine is held up ends by a step") {
  if (!is_apt()) return;
  if (pl::environment("CUDA_DEVICE_MAX_CONNECTIONS") != "8") return skip("it counts on 8 queues");
  const Host host(a);
  const app::Kernel kernel(*host.context, kernel_text, "stall");
  REQUIRE(arrives(one, "a", two, "b", 64, pl::Route::tcp));
  const pl::Buffer y = b.allocate(64);
  bool has_met_lane = false;
  int late_engines = 0;
  for (std::uint64_t seed = 0; const app::Handle& stream : many_streams()) {
    pl::Buffer x = upload(a, noise(64, ++seed));
    a.sync();
    const pl::Transfer got = b.receive(1, y, from_a);
    {
      const Stall stall(a, kernel, stream.get());
      const pl::Transfer sent =
          a.send(1, std::exchange(x, {}), {.peer = "b", .route = pl::Route::tcp});
      // One of the streams shares its queue with the steps.
      if (!sent.wait_for(has_met_lane ? test_timeout : 2s)) {
        REQUIRE(!std::exchange(has_met_lane, true));
      } else if (one.stats().bytes_in_use > 0) {  // The engine has yet to read it.
        ++late_engines;
      }
    }
    a.sync();
    CHECK(holds(y, noise(64, seed)));
    CHECK(eventually([&] { return one.stats().bytes_in_use == 0; }));
  }
  CHECK(late_engines > 0);
}

TEST_CASE("a stream goes on only once a local transfer that has timed out is no longer copied") {
  if (!is_apt()) return;
  const pl::Runtime rt({.devices = {"cuda:0", "cuda:1"}, .limits = {.staging_bytes = 64 * kib}});
  const Host host(rt.device(1));
  const pl::Buffer x = rt.device(0).allocate(64 * mib);
  const pl::Transfer got =
      rt.device(1).receive(1, rt.device(1).allocate(64 * mib), {.timeout = 50ms});
  got.enqueue_wait(host.stream());
  rt.device(0).send(1, x, {.route = pl::Route::staged});
  host.synchronise();
  CHECK(got.wait_for(0s));
}

}  // namespace
}  // namespace test::shared_queues
