// Operations of one runtime in the application's CUDA graphs.
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "runtime/captured_graphs.hpp"
#include "tests/support/capturer.hpp"

namespace test::capture {
namespace {

constexpr std::size_t n = 256;
using Numbers = std::vector<unsigned>;

struct Stages : Pair {
  Capturer one{a};
  Capturer two{b};
  pl::Kernel add = compile(a, "add");
  pl::Buffer x = upload(a, Numbers(n, 1));
  pl::Buffer y = upload(b, Numbers(n, 0));
};

TEST_CASE("launches, fills and copies run with each replay, and not at their capture") {
  if (!can_capture()) return;
  const Stages s;
  const pl::Buffer z = upload(s.a, Numbers(2 * n, 0));
  const pl::Buffer pinned = s.a.allocate(4 * n, {.pinned = true});
  std::vector<std::uint64_t> backwards(n);
  for (std::size_t i = 0; i < n; ++i) backwards[i] = 2 * (n - i) - 1;
  pl::Future<void> launched;
  const Captured graph = s.one.capture([&] {
    s.a.fill(z, 7U, {s.one.stream});
    launched = s.a.launch(s.add, s.one.shape(), s.x, 1U, n);
    launched.wait_on(s.one.stream);
    s.a.launch(s.add, s.one.shape(), s.x.slice(0, 4), 10U, std::size_t{1});
    s.rt.copy(s.x, z.blocks(4, backwards), s.one.with());
    s.rt.copy(s.x.slice(0, 4), z.slice(0, 4), s.one.with()).enqueue_wait(s.one.stream);
    s.rt.copy(s.x, pinned, s.one.with());
  });
  CHECK(s.one.read<unsigned>(s.x) == Numbers(n, 1));
  CHECK_FAILS(launched.get(), invalid_argument, "each replay");
  CHECK_FAILS(launched.wait_on(s.one.stream), invalid_argument, "its own capture");
  s.one.run(graph, 3);
  Numbers expected(2 * n, 7);
  for (std::size_t i = 1; i < 2 * n; i += 2) expected[i] = 4;
  expected.front() = expected.back() = 34;
  CHECK(s.one.read<unsigned>(z) == expected);
  CHECK(s.one.read<unsigned>(pinned) == s.one.read<unsigned>(s.x));
}

TEST_CASE("a captured copy between two devices runs on the stream of either, if it is direct") {
  if (!can_capture()) return;
  const Stages s;
  const bool is_direct = s.rt.route(s.a, s.b).route == pl::Route::direct;
  for (const Capturer* on : {&s.one, &s.two}) {
    const Data data = noise(4 * n, on->device.index());
    s.one.write(s.x, data);
    const Captured graph = on->capture([&] {
      if (is_direct) return void(s.rt.copy(s.x, s.y, on->with()));
      CHECK_FAILS(s.rt.copy(s.x, s.y, on->with()), invalid_argument, "a send and a receive");
    });
    on->run(graph);
    CHECK((s.two.read(s.y) == data) == is_direct);
  }
}

TEST_CASE("a captured pair of two devices moves each replay's bytes, of any view") {
  if (!can_capture()) return;
  const Stages s;
  const std::uint64_t size = 96 * kib;
  const pl::Buffer from = s.a.allocate(2 * size);
  const pl::Buffer to = s.b.allocate(2 * size);
  const auto view = [](const pl::Buffer& whole, int kind, std::uint64_t bytes) {
    if (kind == 0 || bytes == 0) return whole.slice(3, bytes);
    if (kind == 1) return whole.strided({bytes / 48, 48}, {96, 1}, 1);
    std::vector<std::uint64_t> indices(bytes / 6);
    for (std::size_t i = 0; i < indices.size(); ++i) indices[i] = i * 7919 % (2 * indices.size());
    return whole.blocks(6, indices);
  };
  std::uint64_t seed = 0;
  for (const auto& [kind, bytes] :
       {std::pair<int, std::uint64_t>{0, 0}, {0, 48}, {0, size}, {1, size}, {2, 3 * kib}}) {
    const pl::Buffer source = view(from, kind, bytes);
    const pl::Buffer target = view(to, kind == 0 ? 0 : 3 - kind, bytes);
    const auto send = [&] { return s.one.capture([&] { s.a.send(1, source, s.one.with()); }); };
    Captured sends = kind == 1 ? send() : Captured();
    const Captured receives =
        s.two.capture([&] { s.b.receive(1, target, s.two.with()).wait_on(s.two.stream); });
    if (kind != 1) sends = send();
    for (int replay = 0; replay < 2; ++replay) {
      const Data data = noise(bytes, ++seed);
      s.one.write(source, data);
      s.one.run(sends);
      if (replay == 1) sends = {};  // What it has sent is still received.
      s.two.run(receives);
      CHECK(s.two.read(target) == data);
    }
  }
}

TEST_CASE("a captured send waits until the replay before it has been received") {
  if (!can_capture()) return;
  const Stages s;
  if (shared_gpu(s.a) == shared_gpu(s.b)) return skip("two streams of one GPU may share a queue");
  const Captured sends = s.one.capture([&] {
    s.a.launch(s.add, s.one.shape(), s.x, 1U, n);
    s.a.send(1, s.x, s.one.with());
  });
  const Captured receives =
      s.two.capture([&] { s.b.receive(1, s.y, s.two.with()).wait_on(s.two.stream); });
  s.one.replay(sends, 4);
  REQUIRE(Capturer::parks(s.rt));
  CHECK(s.rt.pending().front().waits_for == "the replay before it of the receive of id 1");
  for (unsigned replay = 0; replay < 4; ++replay) {
    s.two.run(receives);
    CHECK(s.two.read<unsigned>(s.y) == Numbers(n, 2 + replay));
  }
  s.one.synchronise();
}

TEST_CASE("within a capture, operations on any of its streams are ordered by their bytes") {
  if (!can_capture()) return;
  const Stages s;
  const Capturer side(s.a);
  const pl::Buffer z = upload(s.a, Numbers(n, 0));
  const pl::Buffer w = upload(s.a, Numbers(n, 0));
  const Captured graph = s.one.capture([&] {
    app::follow(side.stream.handle(), s.one.stream.handle());
    s.a.receive(1, z, s.one.with());
    s.a.launch(s.add, s.one.shape(), s.x, 1U, n);
    s.a.send(1, s.x, side.with());
    s.a.launch(s.add, s.one.shape(), z, 100U, n);
    s.rt.copy(z, w, side.with()).wait_on(s.one.stream);
  });
  for (unsigned replay = 0; replay < 8; ++replay) {
    s.one.run(graph);
    CHECK(s.one.read<unsigned>(w) == Numbers(n, 102 + replay));
  }
}

TEST_CASE("eager work comes before a capture, and needs a stream while a graph uses its bytes") {
  if (!can_capture()) return;
  const Stages s;
  const pl::Buffer z = s.a.allocate(4 * n);
  s.a.receive(5, s.x);
  std::jthread late([&] {
    std::this_thread::sleep_for(a_while);
    s.a.send(5, upload(s.a, Numbers(n, 5)));
  });
  Captured graph = s.one.capture([&] { s.rt.copy(s.x, z, s.one.with()); });
  s.one.replay(graph);
  CHECK(s.one.read<unsigned>(z) == Numbers(n, 5));
  CHECK(download<unsigned>(s.x) == Numbers(n, 5));  // Both only read it.
  CHECK_FAILS(s.a.read(z), invalid_argument, "a CUDA graph uses these bytes", "captured copy");
  CHECK_FAILS(s.a.fill(s.x.slice(4, 4), 0U), invalid_argument, "`.stream`");
  CHECK_FAILS(s.a.launch(s.add, {}, s.x, 1U, n), invalid_argument, "`.stream`");
  CHECK_FAILS(s.a.send(1, z), invalid_argument, "`.stream`");
  graph = {};
  CHECK(download<unsigned>(z) == Numbers(n, 5));

  s.a.receive(6, s.x).cancel();
  graph = s.one.capture(
      [&] { CHECK_FAILS(s.rt.copy(s.x, z, s.one.with()), dependency_failed, "cancelled"); });
}

TEST_CASE("what cannot be captured is refused, and the capture goes on") {
  if (!can_capture()) return;
  const Stages s;
  const pl::Buffer grid = upload(s.a, Numbers(3, 1));
  const pl::Future<void> eager = s.a.fill(s.a.allocate(4), 0U);
  const pl::Stream stream = s.one.stream;
  const pl::Kernel checked =
      s.a.compile({.source = "#include <peerlane/arguments.cuh>\n"
                             "__global__ void set(peerlane::Span<unsigned> x) { x[0] = 1; }",
                   .entry = "set",
                   .checked = true});
  const Captured graph = s.one.capture([&] {
    CHECK_FAILS(s.a.read(s.x, {stream}), invalid_argument, "capture");
    CHECK_FAILS(s.a.write(s.x, noise(4 * n, 1), {stream}), invalid_argument, "capture");
    CHECK_FAILS(eager.wait_on(stream), invalid_argument, "capture");
    CHECK_FAILS(s.a.launch_indirect(s.add, grid, s.one.shape(), s.x, 1U, n), invalid_argument,
                "grid");
    CHECK_FAILS(s.a.launch(s.add, s.one.shape(), s.x), invalid_argument);
    CHECK_FAILS(s.a.launch(checked, s.one.shape(), s.x), invalid_argument, "checked");
    CHECK_FAILS(s.rt.copy(s.x, s.x, s.one.with()), invalid_argument, "overlap");
    CHECK_FAILS(s.rt.copy(s.x, grid, s.one.with()), size_mismatch);
    CHECK_FAILS(s.a.send(1, s.x, s.one.with("nobody")), not_found);
    if (shared_gpu(s.a) != shared_gpu(s.b))
      CHECK_FAILS(s.b.send(1, s.y, s.one.with()), invalid_argument, "that device's context");
    // A load is no harm either.
    s.a.launch(compile(s.a, "number"), s.one.shape(), s.x, 40U, n);
  });
  s.one.run(graph);
  CHECK(s.one.read<unsigned>(s.x)[2] == 42);
  CHECK(s.rt.stats().failed_turns == 0);
}

TEST_CASE("a plan's run cannot be captured, and needs a stream while a graph uses its bytes") {
  if (!can_capture()) return;
  const Stages s;
  const auto launch = [&] { s.a.launch(s.add, {}, s.x, 1U, n); };
  const pl::Plan fused = s.rt.record([&] { launch(), launch(); });
  const pl::Plan lonely = s.rt.record([&] { s.a.send(1, s.x); });
  const Captured graph = s.one.capture([&] {
    s.a.launch(s.add, s.one.shape(), s.x, 10U, n);
    for (const pl::Plan& plan : {fused, lonely})
      CHECK_FAILS(plan.run({.stream = s.one.stream}), invalid_argument, "capture");
  });
  CHECK_FAILS(fused.run(), invalid_argument, "a CUDA graph uses these bytes");
  s.one.replay(graph);
  fused.run({.stream = s.one.stream}).get();
  CHECK(s.one.read<unsigned>(s.x) == Numbers(n, 13));
}

TEST_CASE("a captured half and an eager one both fail, and later pairs do not slip") {
  if (!can_capture()) return;
  const Stages s;
  for (const bool is_eager_first : {true, false}) {
    const pl::Buffer z = s.b.allocate(4 * n);
    pl::Transfer eager = is_eager_first ? s.b.receive(1, z) : pl::Transfer();
    const Captured graph = s.one.capture([&] { s.a.send(1, s.x, s.one.with()); });
    if (!is_eager_first) eager = s.b.receive(1, z);
    CHECK_FAILS(eager.get(), invalid_argument, "the send was captured");
    CHECK_FAILS(s.one.run(graph), invalid_argument, "captured send 1", "the receive was not");
  }
  s.a.send(1, s.x);
  s.b.receive(1, s.y);
  CHECK(download<unsigned>(s.y) == Numbers(n, 1));
}

TEST_CASE("a replay that times out fails its whole graph, for good, and passes nothing on") {
  if (!can_capture()) return;
  const Stages s;
  const pl::Buffer z = upload(s.b, Numbers(n, 0));
  const Captured sends = s.two.capture([&] { s.b.send(1, s.y, s.two.with()); });
  const Captured forwards = s.one.capture([&] {
    s.a.receive(1, s.x, s.one.with("", 30ms));
    s.a.send(2, s.x, s.one.with());
  });
  const Captured receives =
      s.two.capture([&] { s.b.receive(2, z, s.two.with()).wait_on(s.two.stream); });
  std::this_thread::sleep_for(60ms);  // Only a replay's wait counts.
  s.two.write(s.y, repeated(4 * n, 1));
  s.two.run(sends);
  s.one.run(forwards);
  s.two.run(receives);
  s.two.write(z, repeated(4 * n, 2));

  s.one.replay(forwards);
  s.one.synchronise();
  CHECK_FAILS(s.one.read(s.x), dependency_failed, "timed out");
  CHECK_FAILS(s.a.sync(), timeout, "captured receive 1", "a replay of the send of id 1");
  s.a.sync();
  CHECK_FAILS(s.two.run(receives), timeout, "captured receive 2");
  CHECK(s.two.read(z) == repeated(4 * n, 2));
  s.two.write(s.y, repeated(4 * n, 3));
  CHECK_FAILS(s.two.run(sends), timeout, "captured send 1");
  CHECK_FAILS(s.one.run(forwards), timeout);
  CHECK(s.one.read(s.x) == repeated(4 * n, 1));
}

TEST_CASE("eager work that is queued behind a replay fails with it, if it reads its results") {
  if (!can_capture()) return;
  const Stages s;
  const pl::Buffer z = upload(s.a, Numbers(n, 3));
  const Captured receives =
      s.one.capture([&] { s.a.receive(1, s.x, s.one.with()).wait_on(s.one.stream); });
  Captured sends = s.two.capture([&] { s.b.send(1, s.y, s.two.with()); });
  const pl::Buffer to = s.b.allocate(4 * n);
  const pl::Transfer passed_on = s.b.receive(2, to);
  s.one.replay(receives);
  const auto read = s.a.read(s.x, {s.one.stream});
  const auto unrelated = s.a.read(z, {s.one.stream});
  const pl::Transfer sent = s.a.send(2, s.x, s.one.with());
  sends = {};
  CHECK_FAILS(read.get(), dependency_failed, "a CUDA graph that failed", "destroyed");
  CHECK_FAILS(sent.get(), dependency_failed);
  CHECK_FAILS(passed_on.get(), dependency_failed);
  CHECK(unrelated.get().as<unsigned>()[0] == 3);
  CHECK_FAILS(s.a.sync(), cancelled);
}

TEST_CASE("a second graph sends nothing on behind a replay that has failed") {
  if (!can_capture()) return;
  const Stages s;
  const pl::Buffer z = upload(s.a, Numbers(n, 3));
  const Captured receives =
      s.one.capture([&] { s.a.receive(1, s.x, s.one.with("", 30ms)).wait_on(s.one.stream); });
  const Captured passes_on = s.one.capture([&] { s.a.send(2, z, s.one.with()); });
  const Captured takes =
      s.two.capture([&] { s.b.receive(2, s.y, s.two.with()).wait_on(s.two.stream); });
  s.one.replay(receives);
  CHECK_FAILS(s.one.run(passes_on), timeout, "receive 1");
  CHECK_FAILS(s.two.run(takes), dependency_failed, "a CUDA graph that failed", "receive 1");
  CHECK(s.two.read<unsigned>(s.y) == Numbers(n, 0));
}

TEST_CASE("a graph that can never get its bytes fails") {
  if (!can_capture()) return;
  const Stages s;
  const pl::Buffer z = s.a.allocate(4 * n);
  SUBCASE("nothing waits for its receive") {
    const Captured graph = s.one.capture([&] {
      s.a.send(1, s.x, s.one.with());
      s.a.receive(1, z, s.one.with());
    });
    s.a.sync();
    CHECK_FAILS(s.one.run(graph), invalid_argument, "nothing in its graph waits for it");
  }
  SUBCASE("it waits before it sends") {
    const Captured graph = s.one.capture([&] {
      s.a.receive(1, z, s.one.with()).wait_on(s.one.stream);
      CHECK_FAILS(s.a.send(1, s.x, s.one.with()).wait_on(s.one.stream), invalid_argument, "cycle");
    });
    CHECK_FAILS(s.one.run(graph), invalid_argument, "cycle");
  }
  SUBCASE("the sizes differ") {
    const Captured graph = s.one.capture([&] {
      s.a.send(1, s.x.slice(0, 4), s.one.with());
      s.a.receive(1, z, s.one.with()).enqueue_wait(s.one.stream);
    });
    s.one.replay(graph);
    s.one.synchronise();
    CHECK_FAILS(s.a.sync(), size_mismatch);
  }
  SUBCASE("its partner's graph is gone, and sync() tells even once its own is") {
    Captured graph = s.one.capture([&] { s.a.receive(1, z, s.one.with()).wait_on(s.one.stream); });
    std::ignore = s.two.capture([&] { s.b.send(1, s.y, s.two.with()); });
    s.a.sync();
    s.one.replay(graph);
    s.one.synchronise();
    graph = {};
    CHECK_FAILS(s.a.sync(), cancelled, "destroyed");
  }
}

TEST_CASE("a fault in a replay is thrown by sync(), and fails the partner on another GPU") {
  if (!can_capture()) return;
  if (!rig().survives_faults || rig().devices[0] == rig().devices[1])
    return skip("it needs two GPUs that survive a fault");
  const Stages s;
  const pl::Kernel trap =
      s.a.compile({.source = "__global__ void trap() { __trap(); }", .entry = "trap"});
  const Captured sends = s.one.capture([&] {
    s.a.launch(trap, s.one.shape());
    s.a.send(1, s.x, s.one.with());
  });
  const Captured receives =
      s.two.capture([&] { s.b.receive(1, s.y, s.two.with()).wait_on(s.two.stream); });
  s.one.replay(sends);
  CHECK_FAILS(s.one.synchronise(), device_lost);
  CHECK_FAILS(s.a.sync(), device_lost);
  CHECK_FAILS(s.two.run(receives), device_lost, "captured receive 1");
}

TEST_CASE("a graph keeps its memory and its kernel, and then gives all back") {
  if (!can_capture()) return;
  const Stages s;
  const auto in_use = [&] {
    const pl::MemoryUsage usage = s.a.memory_usage();
    return std::pair(usage.device.bytes_in_use, usage.pinned.bytes_in_use);
  };
  s.a.sync();
  const auto before = in_use();
  for (unsigned round = 0; round < 3; ++round) {
    const Captured graph = s.one.capture([&] {
      const pl::Buffer passing = s.a.allocate(4 * n);
      s.a.launch(compile(s.a, "number"), s.one.shape(), passing, round, n);
      s.a.send(1, passing, s.one.with());
      s.a.receive(1, s.x, s.one.with()).wait_on(s.one.stream);
    });
    s.a.trim();
    const pl::Buffer other = s.a.allocate(4 * n);
    s.one.write(other, repeated(4 * n, 9));
    s.one.run(graph);
    CHECK(s.one.read<unsigned>(s.x)[5] == round + 5);
    CHECK(holds(other, repeated(4 * n, 9)));
  }
  CHECK(eventually([&] { return in_use() == before; }));
}

TEST_CASE("closing releases a parked replay, and the graph may outlive its runtime") {
  if (!can_capture()) return;
  std::optional<Pair> s(std::in_place);
  const Capturer one(s->a);
  const auto owner = std::make_shared<pl::Buffer>(one.device.allocate(16));
  const app::Context context(shared_gpu(one.device));
  app::Graph graph(one.stream.handle(), [&] {
    const pl::Buffer wrapped = one.device.wrap(owner->address(), 16, owner);
    one.device.receive(1, wrapped, one.with()).wait_on(one.stream);
  });
  graph.replay(one.stream.handle());
  REQUIRE(Capturer::parks(s->rt));
  s.reset();
  for (int replay = 0; replay < 2; ++replay) {
    if (replay > 0) graph.replay(one.stream.handle());
    one.synchronise();
    CHECK_FAILS(one.device.sync(), shutting_down, "closed");
  }
  CHECK(owner.use_count() > 1);
  graph = {};

  // Opening a runtime does the same, but a sanitizer allows a child no threads.
  std::this_thread::sleep_for(a_while);
  const pid_t child = fork();
  if (child == 0) {
    pl::runtime::CapturedGraphs::trim();
    _exit(owner.use_count() > 1 ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK_MESSAGE(status == 0, "a child must free nothing of its parent's");
  CHECK(eventually([&] { return one.device.trim(), owner.use_count() == 1; }));
}

}  // namespace
}  // namespace test::capture
