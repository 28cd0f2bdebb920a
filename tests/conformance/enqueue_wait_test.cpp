// Streams that wait for transfers within one process, before those have a partner.
#include "tests/support/application.hpp"
#include "tests/support/rig.hpp"

namespace test::enqueue_wait {
namespace {

constexpr std::size_t count = 50'000;

bool has_streams() {
  if (lacks("streams")) return false;
  if (shared_gpu(Pair().b) >= 0) return true;
  skip("it needs a receiver in a primary context");
  return false;
}

/// An application on the GPU of `b`, whose stream copies `y` into `seen`.
struct Reader : Pair {
  Reader() {
    a.sync();
    b.sync();
  }

  void read_on_stream() const {
    assign.launch(stream.get(), 32, seen.address(), y.address(), count);
  }

  app::Context context{shared_gpu(b)};
  app::Handle stream = app::make_stream();
  app::Kernel assign{context, kernel_text, "assign"};
  pl::Buffer x = upload(a, noise(4 * count, 1));
  pl::Buffer y = upload(b, repeated(4 * count, 0));
  pl::Buffer seen = b.allocate(4 * count);
};

TEST_CASE("a run starts after a stream, and a stream goes on after all of a run") {
  if (!has_streams()) return;
  const Reader s;
  const pl::Kernel add = compile(s.b, "add");
  const pl::Buffer late = s.b.allocate(4 * count);
  const auto add_twice = [&] {
    for (int i = 0; i < 2; ++i) s.b.launch(add, {}, s.y, 1U, count);
  };
  const pl::Plan fused = s.rt.record(add_twice);
  const pl::Plan with_half = s.rt.record([&] {
    s.b.receive(1, late);
    add_twice();
  });
  const app::Kernel stall(s.context, kernel_text, "stall");
  Latch latch(s.b);
  stall.launch(s.stream.get(), 1, latch.flags(), s.y.address(), 10U, count);
  const pl::Run first = fused.run({.stream = s.stream.get()});
  CHECK(!first.wait_for(a_while));
  latch.open();
  first.wait_on(s.stream.get());

  const pl::Run second = with_half.run();
  second.enqueue_wait(s.stream.get());
  s.read_on_stream();
  s.assign.launch(s.stream.get(), 32, s.y.address(), late.address(), count);
  s.a.send(1, s.x);
  app::synchronise(s.stream.get());
  second.get();
  CHECK(download<unsigned>(s.seen) == std::vector(count, 14U));
  CHECK(holds(s.y, noise(4 * count, 1)));
}

TEST_CASE(
    "enqueue_wait returns before the partner has posted, and orders the stream on each route") {
  if (!has_streams()) return;
  const Reader s;
  std::vector<std::uint32_t> order(1000);
  for (std::uint32_t i = 0; i < order.size(); ++i) order[i] = i * 7 % 1000;
  for (pl::TransferOptions options : s.routes()) {
    for (const bool is_scattered : {false, true}) {
      s.b.fill(s.y, 0U).get();
      options.stream = {};
      const pl::Buffer from = is_scattered ? s.x.blocks(4 * count / 1000, order) : s.x;
      const Data data = download(from);
      const pl::Transfer got =
          s.b.receive(1, s.y, {.stream = s.stream.get(), .timeout = test_timeout});
      got.enqueue_wait(s.stream.get());
      s.read_on_stream();
      CHECK_FALSE(got.wait_for(0s));
      s.a.send(1, from, options);
      app::synchronise(s.stream.get());
      got.get();
      CHECK(holds(s.seen, data));
    }
  }
}

TEST_CASE("enqueue_wait after pairing, and on other operations, orders the stream too") {
  if (!has_streams()) return;
  const Reader s;
  s.rt.copy(s.x, s.y).enqueue_wait(s.stream.get());
  s.read_on_stream();
  app::synchronise(s.stream.get());
  CHECK(holds(s.seen, noise(4 * count, 1)));
  s.b.fill(s.y, std::uint8_t{3}).enqueue_wait(s.stream.get());
  s.read_on_stream();
  app::synchronise(s.stream.get());
  CHECK(holds(s.seen, repeated(4 * count, 3)));
  s.rt.copy(s.x.slice(0, 0), s.y.slice(0, 0)).enqueue_wait(s.stream.get());
  app::synchronise(s.stream.get());
}

TEST_CASE("enqueue_wait lets the stream go on at a timeout, a cancel, a mismatch and a close") {
  if (!has_streams()) return;
  Reader s;
  const auto waited = [&](std::uint64_t id, pl::Timeout timeout) {
    pl::Transfer got = s.b.receive(id, s.y, {.timeout = timeout});
    got.enqueue_wait(s.stream.get());
    return got;
  };
  waited(1, 10ms);
  app::synchronise(s.stream.get());
  CHECK_FAILS(s.b.sync(), timeout);
  CHECK(waited(2, pl::forever).cancel());
  app::synchronise(s.stream.get());
  const pl::Transfer mismatched = waited(3, pl::forever);
  s.a.send(3, s.x.slice(0, 1));
  app::synchronise(s.stream.get());
  CHECK_FAILS(mismatched.get(), size_mismatch);
  CHECK_NOTHROW(mismatched.enqueue_wait(s.stream.get()));
  CHECK_FAILS(mismatched.enqueue_wait({}), invalid_argument, "no stream");

  const pl::Transfer unpaired = s.b.receive(4, s.y);
  CHECK(app::capture(s.stream.get(), [&] {
    CHECK_FAILS(unpaired.enqueue_wait(s.stream.get()), invalid_argument, "capture");
  }));
  unpaired.enqueue_wait(s.stream.get());
  s.rt.close();
  app::synchronise(s.stream.get());
  CHECK_FAILS(unpaired.get(), shutting_down);
}

}  // namespace
}  // namespace test::enqueue_wait
