// Living beside an application's own CUDA: its streams, its memory, its context and its captures.
#include "tests/support/application.hpp"

#include <atomic>
#include <optional>
#include <thread>

#include "base/binding.hpp"
#include "base/extent.hpp"
#include "tests/support/application_contexts.hpp"
#include "tests/support/rig.hpp"

namespace {

using namespace test;

constexpr std::size_t n = 256;

bool shares_contexts() {
  if (lacks("streams, and wraps nothing")) return false;
  const Pair pair;
  if (shared_gpu(pair.a) >= 0 && shared_gpu(pair.b) >= 0) return true;
  skip("it needs two devices in primary contexts");
  return false;
}

/// An application on the GPU of `a`, with a stream that can be held.
struct Application : Pair {
  Application() {
    a.sync();
    b.sync();
  }
  Application(const Application&) = delete;
  Application& operator=(const Application&) = delete;
  ~Application() {
    latch.open();
    app::synchronise(stream.get());
  }

  /// Keeps the stream busy until the latch opens; then adds 1 to `x`.
  void hold_stream() const { stall.launch(stream.get(), 1, latch.flags(), x.address(), 1U, n); }

  app::Context context{shared_gpu(a)};
  app::Handle stream = app::make_stream();
  app::Kernel stall{context, kernel_text, "stall"};
  app::Kernel own_add{context, kernel_text, "add"};
  pl::Kernel add = compile(a, "add");
  Latch latch{a};
  pl::Buffer x = upload(a, std::vector(n, 1U));
  pl::Buffer y = upload(b, std::vector(n, 0U));
};

TEST_CASE("each operation starts after what the caller's stream holds") {
  if (!shares_contexts()) return;
  Application s;
  const pl::Stream stream = s.stream.get();
  s.hold_stream();
  unsigned expected = 7;
  std::function<bool(std::chrono::milliseconds)> settled;
  const auto watch = [&](auto future) {
    settled = [future](auto limit) { return future.wait_for(limit); };
  };
  const std::vector<unsigned> sevens(n, 7);
  SUBCASE("write") { watch(s.a.write(s.x, std::as_bytes(std::span(sevens)), {.stream = stream})); }
  SUBCASE("fill") { watch(s.a.fill(s.x, 7U, {.stream = stream})); }
  SUBCASE("launch") { watch(s.a.launch(s.add, {.stream = stream}, s.x, 5U, n)); }
  SUBCASE("read") {
    watch(s.a.read(s.x, {.stream = stream}));
    expected = 2;
  }
  SUBCASE("receive") {
    s.b.send(1, upload(s.b, sevens));
    watch(s.a.receive(1, s.x, {.stream = stream}));
  }
  SUBCASE("staged copy") {
    watch(s.rt.copy(upload(s.b, sevens), s.x, {.stream = stream, .route = pl::Route::staged}));
  }
  CHECK_FALSE(settled(a_while));
  s.latch.open();
  app::synchronise(s.stream.get());
  CHECK(download<unsigned>(s.x) == std::vector(n, expected));
}

TEST_CASE("a busy caller's stream delays nothing that does not depend on it") {
  if (!shares_contexts()) return;
  Application s;
  const pl::Buffer other = upload(s.a, std::vector(n, 10U));
  const pl::Buffer other_target = s.b.allocate(other.size());
  s.hold_stream();
  // More dependants than the driver would queue in one stream.
  for (int i = 0; i < 2000; ++i) {
    s.a.launch(s.add, {.stream = i % 20 == 0 ? s.stream.get() : pl::Stream()}, s.x, 1U, n);
  }
  s.rt.copy(s.x, s.y, {.stream = s.stream.get()});
  s.a.launch(s.add, {}, other, 1U, n);
  s.rt.copy(other, other_target);
  CHECK(s.b.read(other_target).wait_for(test_timeout));
  s.latch.open();
  CHECK(download<unsigned>(s.y) == std::vector(n, 2002U));
}

TEST_CASE("a backlog's fence does not tie earlier work to a later one's stream") {
  if (!shares_contexts()) return;
  Application s;
  const pl::Kernel assign = compile(s.a, "assign");
  const pl::Buffer early = upload(s.a, std::vector(n, 0U));
  const pl::Buffer late = s.a.allocate(early.size());
  s.hold_stream();
  s.a.receive(1, early);
  for (int i = 0; i < 20; ++i) s.a.launch(s.add, {}, early, 1U, n);
  s.a.launch(assign, {.stream = s.stream.get()}, pl::out(late), pl::in(early), n);
  for (int i = 0; i < 20; ++i) s.a.launch(s.add, {}, late, 1U, n);
  s.b.send(1, s.y).get();
  std::this_thread::sleep_for(a_while);
  CHECK(s.a.read(early).wait_for(test_timeout));
}

TEST_CASE("wait_on orders a stream after an operation, without waiting for it") {
  if (!shares_contexts()) return;
  Application s;
  const app::Handle consumer = app::make_stream();
  const pl::Buffer z = s.a.allocate(s.x.size());
  s.hold_stream();
  const pl::Transfer copied = s.rt.copy(s.x, z, {.stream = s.stream.get()});
  copied.wait_on(consumer.get());
  s.own_add.launch(consumer.get(), 1, z.address(), 10U, n);
  CHECK_FALSE(copied.wait_for(a_while));
  s.latch.open();
  app::synchronise(consumer.get());
  CHECK(download<unsigned>(z) == std::vector(n, 12U));
}

TEST_CASE("callers that order their streams after each transfer at once see every round's bytes") {
  if (!shares_contexts()) return;
  const Application s;
  const app::Kernel number(s.context, kernel_text, "number");
  const app::Kernel verify(s.context, kernel_text, "verify");
  const pl::Buffer wrong = upload(s.a, std::vector{0U});
  s.a.sync();
  const auto rounds = [&](std::uint64_t id) {
    const app::Context own(shared_gpu(s.a));
    const void* const context = app::current_context();
    const app::Handle one = app::make_stream();
    const app::Handle two = app::make_stream();
    const pl::Buffer x = s.a.allocate(4 * n);
    const pl::Buffer y = s.a.allocate(4 * n);
    for (int round = 0; round < scaled(500); ++round) {
      number.launch(one.get(), 1, x.address(), round, n);
      const pl::Transfer sent = s.a.send(id, x, {.stream = one.get()});
      const pl::Transfer got = s.a.receive(id, y, {.stream = two.get()});
      sent.wait_on(one.get());
      got.wait_on(two.get());
      verify.launch(two.get(), 1, y.address(), round, n, wrong.address());
    }
    // The caller does not come back for this one, and does not block on it either.
    const auto is_done = std::make_shared<std::atomic<bool>>();
    s.rt.copy(x, y, {.stream = two.get()}).on_ready([is_done] { *is_done = true; });
    CHECK(eventually([&] { return is_done->load(); }));
    CHECK(app::current_context() == context);
  };
  rounds(1);
  {
    const std::jthread other(rounds, 2);
    rounds(3);
  }
  CHECK(download<unsigned>(wrong) == std::vector{0U});
}

TEST_CASE("stream 0 is a real stream, on a thread with or without a context") {
  if (!shares_contexts()) return;
  Application s;
  s.stall.launch(nullptr, 1, s.latch.flags(), s.x.address(), 1U, n);
  const pl::Future<pl::Bytes> here = s.a.read(s.x, {.stream = nullptr});
  pl::Future<pl::Bytes> there;
  std::jthread([&] { there = s.a.read(s.x, {.stream = nullptr}); }).join();
  CHECK_FALSE(here.wait_for(a_while));
  CHECK_FALSE(there.wait_for(0s));
  s.latch.open();
  CHECK(here.get().as<unsigned>()[0] == 2);
  CHECK(there.get().as<unsigned>()[0] == 2);
  CHECK_FAILS(here.wait_on({}), invalid_argument, "no stream");
}

TEST_CASE("a receive and a kernel on each of 40 streams, with the sends in reverse") {
  if (!shares_contexts()) return;
  const Application s;
  std::vector<app::Handle> streams;
  std::vector<pl::Buffer> targets;
  std::vector<pl::Future<void>> launches;
  for (std::uint64_t id = 0; id < 40; ++id) {
    void* const stream = streams.emplace_back(app::make_stream()).get();
    const pl::Buffer& target = targets.emplace_back(s.a.allocate(4 * n));
    s.own_add.launch(stream, 1, target.address(), 1U, n);
    s.a.receive(id, target, {.stream = stream});
    launches.push_back(s.a.launch(s.add, {.stream = stream}, target, 100U, n));
  }
  for (unsigned id = 40; id-- > 0;) {
    s.b.send(id, upload(s.b, std::vector(n, id)));
    launches[id].wait_on(streams[id].get());
    s.own_add.launch(streams[id].get(), 1, targets[id].address(), 1000U, n);
  }
  for (unsigned id = 0; id < 40; ++id) {
    app::synchronise(streams[id].get());
    CHECK(download<unsigned>(targets[id]) == std::vector(n, id + 1100));
  }
}

TEST_CASE("work beside a capture does not spoil it") {
  if (!shares_contexts()) return;
  const Application s;
  const app::Handle other = app::make_stream();
  CHECK(app::capture(s.stream.get(), [&] {
    for (int i = 0; i < 20; ++i) s.rt.copy(s.x, s.y, {.stream = other.get()}).wait_on(other.get());
    CHECK_FAILS(s.a.read(s.x, {.stream = s.stream.get()}), invalid_argument, "capture");
    CHECK_FAILS(s.a.read(s.x).wait_on(s.stream.get()), invalid_argument, "capture");
    const pl::Buffer fresh = upload(s.a, noise(9 * mib, 1));
    const pl::Buffer target = s.b.allocate(fresh.size());
    for (const pl::TransferOptions& options : s.routes()) s.rt.copy(fresh, target, options);
    s.a.launch(compile(s.a, "add"), {}, s.x, 1U, n);
    CHECK(holds(target, noise(9 * mib, 1)));
  }));
  CHECK(s.rt.stats().failed_turns == 0);
}

TEST_CASE("plain, pool and VMM memory can be wrapped; it goes direct where the sender reaches it") {
  if (!shares_contexts()) return;
  Application s;
  const Data data = noise(5 * mib, 1);
  const bool by_peer_access = shared_gpu(s.a) != shared_gpu(s.b);
  for (const app::Memory kind : {app::Memory::plain, app::Memory::pool, app::Memory::vmm}) {
    const app::Handle memory = app::allocate(s.context, kind, 6 * mib);
    const pl::Buffer wrapped = s.a.wrap(static_cast<char*>(memory.get()) + mib, data.size());
    const pl::Buffer back = s.b.allocate(data.size());
    const pl::Report in = s.rt.copy(upload(s.b, data), wrapped).get();
    const pl::Report out = s.rt.copy(wrapped, back).get();
    CHECK(holds(back, data));
    const bool hidden = by_peer_access && kind != app::Memory::plain;
    const bool can_pull = s.rt.route(s.a, s.b).route == pl::Route::direct;
    CHECK(in.route == (hidden && !can_pull ? pl::Route::staged : s.rt.route(s.b, s.a).route));
    CHECK(out.route == s.rt.route(s.a, s.b).route);
    if (hidden && s.rt.route(s.b, s.a).route == pl::Route::direct) {
      app::grant(memory.get(), 6 * mib, shared_gpu(s.b));
      const pl::Buffer opened = s.a.wrap(memory.get(), data.size());
      CHECK(s.rt.copy(back, opened).get().route == pl::Route::direct);
      CHECK(holds(opened, data));
    }

    CHECK_FAILS(s.a.wrap(memory.get(), 6 * mib + 1), invalid_argument, "wrap", "6291457");
    if (by_peer_access) CHECK_FAILS(s.b.wrap(memory.get(), 1), invalid_argument, s.a.info().name);
  }
  CHECK_FAILS(s.a.wrap(const_cast<std::byte*>(data.data()), 1), invalid_argument, "not GPU memory");
  CHECK_FAILS(s.a.wrap(s.latch.flags(), 1), invalid_argument, "not GPU memory");
  const pl::Runtime apart({.devices = {s.a.info().name + "/private"}});
  const app::Handle plain = app::allocate(s.context, app::Memory::plain, 1);
  CHECK_FAILS(apart.device(0).wrap(plain.get(), 1), invalid_argument, "another context");
}

TEST_CASE("under a green context, stream 0 is that context's, and its memory can be wrapped") {
  if (!shares_contexts()) return;
  for (const pl::Address zero : {pl::Address{0}, pl::detail::own_default_stream}) {
    CAPTURE(zero);
    Application s;
    const app::GreenContext green(s.context.gpu());
    const app::Handle memory = app::allocate(s.context, app::Memory::plain, 4 * n);
    const pl::Buffer x = s.a.wrap(memory.get(), 4 * n);
    s.a.fill(x, 1U).get();
    const pl::Stream stream = pl::pointer_to(zero);
    s.own_add.launch(nullptr, 1, memory.get(), 0U, n);  // A first launch may wait for others.
    s.stall.launch(nullptr, 1, s.latch.flags(), memory.get(), 1U, n);
    const pl::Transfer copied = s.rt.copy(x, s.y, {.stream = stream});
    CHECK_FALSE(copied.wait_for(a_while));
    s.latch.open();
    CHECK(download<unsigned>(s.y) == std::vector(n, 2U));

    std::fill_n(s.latch.flags(), 2, 0U);
    s.latch.stall(x, 1).wait_on(stream);
    CHECK(app::default_stream_is_busy());
    s.latch.open();
    s.rt.close();
    app::synchronise(nullptr);
  }
}

TEST_CASE("memory of a context that the application has created is refused") {
  if (!shares_contexts()) return;
  const Pair pair;
  const app::Context primary(shared_gpu(pair.a));
  const app::CreatedContext created(primary.gpu());
  const app::Handle memory = app::allocate(primary, app::Memory::plain, 4);  // In the current one.
  CHECK_FAILS(pair.a.wrap(memory.get(), 4), invalid_argument, "another context");
}

TEST_CASE("other GPUs get no context, and the caller's stays as it was") {
  if (lacks("streams")) return;
  const std::string& name = rig().devices.back();
  if (name == "host") return skip("it needs a GPU");
  const auto work = [&] {
    std::vector<bool> had_context;
    for (int gpu = 0; gpu + 1 < std::ssize(pl::devices()); ++gpu)
      had_context.push_back(app::has_primary_context(gpu));
    void* const before = app::current_context();
    const pl::Runtime rt({.devices = {name}});
    const pl::Device device = rt.device(0);
    const pl::Buffer x = upload(device, std::vector{1U});
    device.launch(compile(device, "add"), {.stream = nullptr}, x, 1U, std::size_t{1})
        .wait_on(nullptr);
    CHECK(download<unsigned>(x) == std::vector{2U});
    CHECK(app::current_context() == before);
    for (int gpu = 0; const bool had : had_context) {
      CHECK(app::has_primary_context(gpu) == (had || gpu == shared_gpu(device)));
      ++gpu;
    }
  };
  work();
  const app::Context callers(0);
  work();
}

}  // namespace
