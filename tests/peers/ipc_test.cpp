// The route between two runtimes of one machine.
#include <numeric>
#include <random>

#include "tests/peers/support.hpp"
#ifdef PEERLANE_HAS_CUDA
#include "tests/support/application.hpp"
#endif

namespace test::ipc {
namespace {

bool says(const pl::Report& report, std::string_view words) {
  return report.reason.find(words) != std::string::npos;
}

/// Moves `from` into `to`, and checks every byte and that both sides report alike.
pl::Report carry(const pl::Buffer& from, const pl::Buffer& to) {
  const Data data = download(from);
  to.device().fill(to, std::uint8_t{0});
  const pl::Transfer sent = from.device().send(1, from, to_b);
  pl::Report report = to.device().receive(1, to, from_a).get();
  CHECK(holds(to, data));
  CHECK((sent.get().route == report.route && sent.get().reason == report.reason));
  return report;
}

bool is_mapped(const pl::Report& report) {
  return report.route == pl::Route::ipc && says(report, "maps the");
}

/// The application's own memory on that device, with `data` in it.
pl::Buffer wrap_new(const pl::Device& device, const Data& data, [[maybe_unused]] bool vmm = false) {
  std::shared_ptr<void> memory;
#ifdef PEERLANE_HAS_CUDA
  if (const int gpu = shared_gpu(device); gpu >= 0) {
    const app::Context context(gpu);
    memory = {app::allocate(context, vmm ? app::Memory::vmm : app::Memory::plain, data.size())};
    memory = {memory.get(), [gpu, inner = memory](void*) mutable {
                const app::Context again(gpu);
                inner.reset();
              }};
  }
#endif
  if (!memory) memory = std::shared_ptr<void>(std::malloc(data.size()), std::free);
  pl::Buffer buffer = device.wrap(memory.get(), data.size(), memory);
  device.write(buffer, data);
  return buffer;
}

TEST_CASE_FIXTURE(Linked, "every kind of view is pulled from where it lies, into any other") {
  const pl::Buffer x = upload(a, noise(3 * mib, 1));
  const pl::Buffer far = upload(a, noise(5 * mib, 2));
  std::vector<unsigned> indices(600);
  std::iota(indices.begin(), indices.end(), 0U);
  std::shuffle(indices.begin(), indices.end(), std::mt19937(1));
  const pl::Buffer pages = x.blocks(512, indices);
  const std::vector<pl::Buffer> views{
      x.slice(7, 1001),
      x.strided({300, 7}, {4096, 48}, 16, 32),
      x.strided({50, 4}, {-1024, 0}, 6, mib).slice(3, 1000),
      pages,
      pages.slice(700, 100'000),
      x.blocks(2064, {9, 3, 70, 4, 11, 30, 2, 8, 41, 6, 50, 1, 15, 33, 17, 21, 0, 60})
          .slice(48, 36'000),
      pl::concat({far.slice(mib, 40'016), pages.slice(512, 20'480), x.slice(16, 1040)}),
      pl::concat({far.slice(mib, 33), pages, far.blocks(100, indices), x.slice(1, 5)})};
  const pl::Buffer y = b.allocate(2 * mib);
  for (const pl::Buffer& view : views) {
    CAPTURE(&view - views.data());
    CHECK(is_mapped(carry(view, y.slice(5, view.size()))));
    CHECK(is_mapped(carry(view, y.strided({view.size()}, {2}, 1))));
    CHECK(is_mapped(carry(view, b.allocate(view.size(), {.pinned = true}))));
  }
  CHECK(two.stats().ipc_mappings == 2);

  const pl::Buffer packed = y.slice(0, pages.size());
  const std::uint64_t uploads = two.stats().view_uploads;
  CHECK(carry(pages, packed).mover == pl::Mover::kernel);
  CHECK(two.stats().view_uploads == uploads);
}

TEST_CASE_FIXTURE(Linked, "a slice of a long concat names only its own slabs") {
  std::vector<pl::Buffer> parts;
  for (std::uint64_t i = 0; i < 8; ++i)
    parts.push_back(upload(a, noise(2 * mib, i)).slice(8, 1000));
  pl::Buffer all = pl::concat(parts);
  const pl::Buffer middle = all.slice(2500, 1000);
  CHECK(is_mapped(carry(middle, b.allocate(1000))));
  CHECK(is_mapped(carry(all, b.allocate(8000))));
  parts.clear();
  all = {};
  a.trim();
  CHECK(is_mapped(carry(middle, b.allocate(1000))));
}

TEST_CASE_FIXTURE(Linked, "a pull that has not begun is dropped when its receive is cancelled") {
  const pl::Buffer x = a.allocate(64 * kib).strided({512}, {0}, 64 * kib);
  a.fill(x.slice(0, 64 * kib), std::uint8_t{1});
  REQUIRE(is_mapped(carry(x, b.allocate(x.size()))));
  std::vector<std::pair<pl::Buffer, pl::Transfer>> all;
  for (int i = 0; i < 16; ++i) {
    const pl::Buffer y = b.allocate(x.size());
    b.fill(y.slice(0, 8), std::uint8_t{0}).get();
    all.emplace_back(y.slice(0, 8), b.receive(1, y, from_a));
  }
  for (int i = 0; i < 16; ++i) a.send(1, x, to_b);
  one.send_message(0, {}, {.peer = "b"}).get();
  const auto& [last, got] = all.back();
  const bool was_in_time = got.cancel() && !all[8].second.wait_for(0s);
  REQUIRE(got.wait_for(test_timeout));
  last.clear_failure();
  if (!was_in_time || !b.info().uuid.empty()) return skip("the copies were too quick");
  CHECK(holds(last, repeated(8, 0)));
}

TEST_CASE_FIXTURE(Linked, "45 MiB from offset 7 MiB of the application's chunks in a row") {
  const pl::Buffer x = wrap_new(a, noise(60 * mib, 1), true);
  CHECK(carry(x.slice(7 * mib, 45 * mib), b.allocate(45 * mib)).route == pl::Route::ipc);
}

TEST_CASE(
    "memory that cannot be exported is staged or relayed in bounded memory, with no warning") {
  const Linked peers([](pl::RuntimeOptions& options) { options.limits.staging_bytes = mib; });
  const Data data = noise(9 * mib + 1, 1);
  const pl::Buffer wrapped = wrap_new(peers.a, data);
  const pl::Buffer pinned = peers.a.allocate(data, {.pinned = true});
  const pl::Buffer y = peers.b.allocate(2 * data.size());
  peers.one.send_message(0, {}, {.peer = "b"}).get();
  const std::string log = stderr_of([&] {
    for (const pl::Buffer& x :
         {wrapped, pinned, wrapped.strided({9000}, {1000}, 300), wrapped.slice(1, 1),
          pl::concat({upload(peers.a, noise(5, 2)), wrapped.slice(0, mib)})}) {
      const pl::Report report = carry(x, y.strided({x.size()}, {x.size() < mib ? 2 : 1}, 1));
      const bool fits = shared_gpu(peers.a) >= 0 && x.size() <= 8 * mib;
      CHECK((report.route == pl::Route::ipc && says(report, fits ? "staged, because" : "relayed")));
    }
  });
  CHECK(log.empty());

  // Chunks of all sizes share the relay, and some are given up on the way.
  std::mt19937_64 random(1);
  std::vector<std::tuple<pl::Buffer, std::uint64_t, pl::Transfer>> all;
  for (std::uint64_t id = 0; id < 200; ++id) {
    const std::uint64_t size = 1 + random() % (id % 8 == 0 ? mib : 50 * kib);
    const pl::Buffer to = peers.b.allocate(size);
    const pl::Transfer sent = peers.a.send(id, wrapped.slice(id, size), to_b);
    all.emplace_back(to, id, peers.b.receive(id, to, from_a));
    if (id % 10 == 3) (id % 20 == 3 ? sent : std::get<2>(all[id - 3])).cancel();
  }
  for (const auto& [to, id, got] : all) {
    const bool cancelled = mismatch([&, &got = got] { got.get(); }, pl::Errc::cancelled).empty();
    CHECK((cancelled ? id % 10 == 3 || id % 10 == 0
                     : holds(to, std::span(data).subspan(id, to.size()))));
  }
}

TEST_CASE_FIXTURE(Parent, "it works where a process may not reach into another") {
  const auto child = start("b", "confined");
  const auto report = echoes("b", noise(3 * mib, 1));
  CHECK((report && is_mapped(*report)));
}

TEST_CASE("memory that is freed and made again is never stale, and its mappings go") {
  const Setting quiet("PEERLANE_LOG", "error");
  const Linked peers([](pl::RuntimeOptions& options) { options.limits.ipc_mappings = 8; });
  const pl::Buffer y = peers.b.allocate(4096);
  std::vector<pl::Buffer> kept;
  int mapped = 0;
  const int rounds = scaled(rig().devices[0] == "host" ? 1000 : 200);
  for (int round = 0; round < rounds; ++round) {
    {
      const pl::Buffer x = peers.a.allocate(2 * mib);
      peers.a.fill(x.slice(0, y.size()), round);
      const pl::Transfer sent = peers.a.send(1, x.slice(0, y.size()), to_b);
      mapped += is_mapped(peers.b.receive(1, y, from_a).get()) ? 1 : 0;
      sent.get();
      if (round % (rounds / 20) == 0) kept.push_back(x);
    }
    peers.a.trim();
    REQUIRE(download<int>(y) == std::vector(1024, round));
    REQUIRE(peers.two.stats().ipc_mappings <= 8);
  }
  CHECK(mapped > rounds / 2);
  kept.resize(1);
  peers.a.trim();
  CHECK(eventually([&] { return peers.two.stats().ipc_mappings == 0; }));
  CHECK(is_mapped(carry(kept[0].slice(0, y.size()), y)));
  peers.one.remove_peer("b");
  CHECK(eventually([&] { return peers.two.stats().ipc_mappings == 0; }));
}

TEST_CASE("a view of more slabs than may be mapped is relayed") {
  const Linked peers([](pl::RuntimeOptions& options) { options.limits.ipc_mappings = 2; });
  std::vector<pl::Buffer> parts;
  for (std::uint64_t i = 0; i < 3; ++i)
    parts.push_back(upload(peers.a, noise(2 * mib, i)).slice(i, 1000));
  CHECK(says(carry(pl::concat(parts), peers.b.allocate(3000)), "limits.ipc_mappings"));
}

TEST_CASE_FIXTURE(Linked, "a burst from many slabs is mapped a few at a time") {
  std::vector<std::pair<pl::Buffer, pl::Buffer>> pairs;
  for (unsigned i = 0; i < 60; ++i) {
    pairs.emplace_back(a.allocate(2 * mib).slice(0, 4), b.allocate(2 * mib).slice(0, 4));
    a.fill(pairs.back().first, i);
  }
  for (const auto& [x, y] : pairs) b.receive(1, y, from_a);
  for (const auto& [x, y] : pairs) a.send(1, x, to_b);
  for (unsigned i = 0; const auto& [x, y] : pairs) CHECK(download<unsigned>(y)[0] == i++);
  CHECK(one.stats().ipc_mappings + two.stats().ipc_mappings == pairs.size());
}

TEST_CASE_FIXTURE(Linked, "a source that changes once its send has failed reaches no success") {
  const std::uint64_t size = static_cast<std::uint64_t>(scaled(30)) * mib;
  const pl::Buffer x = a.allocate(size);
  const pl::Buffer y = b.allocate(size);
  int cancelled = 0;
  for (int round = 0; round < 20; ++round) {
    a.fill(x, std::uint8_t{1}).get();
    const pl::Transfer got = b.receive(1, y, from_a);
    const pl::Transfer sent = a.send(1, x, to_b);
    sent.wait_for(round * round * 10us);
    sent.cancel();
    a.fill(x.slice(size - 8, 8), std::uint8_t{2});
    if (mismatch([&] { got.get(); }, pl::Errc::cancelled).empty()) {
      ++cancelled;
    } else {
      CHECK(holds(y.slice(size - 8, 8), repeated(8, 1)));
    }
  }
  CHECK(cancelled > 0);
}

TEST_CASE("a side that has turned it off is reached by its sockets") {
  const Linked closed([](pl::RuntimeOptions& options) {
    if (options.name == "a") options.limits.ipc_mappings = 0;
  });
  const pl::Buffer x = upload(closed.a, noise(100, 1));
  const pl::Buffer y = closed.b.allocate(100);
  CHECK(carry(x, y).route == pl::Route::tcp);
  closed.a.send(1, x, {.peer = "b", .route = pl::Route::ipc});
  CHECK_FAILS(closed.b.receive(1, y, from_a).get(), unavailable, "ipc", "share no memory");
}

TEST_CASE("a GPU and a host device share pinned memory") {
  if (rig().devices[0] == "host") return skip("it needs a GPU");
  const Linked mixed([](pl::RuntimeOptions& options) {
    if (options.name == "a") options.devices = {"host"};
  });
  const pl::Report report = carry(upload(mixed.a, noise(mib, 1)), mixed.b.allocate(mib));
  CHECK((report.route == pl::Route::ipc && says(report, "a GPU and a host device")));
  CHECK(arrives(mixed.two, "b", mixed.one, "a", mib, pl::Route::ipc));
}

TEST_CASE_FIXTURE(Parent, "GPUs are matched by UUID, in whatever order a process sees them") {
  if (!is_simulated()) return skip("it needs the simulated driver");
  // The child takes its cuda:1, and this process card 0.
  for (const auto& [cards, words] :
       {std::pair("10", "maps the"), {"01", "passed its probe"}, {"12", "CUDA_VISIBLE_DEVICES"}}) {
    const Setting visible("PEERLANE_SIM_CARDS", cards);
    const auto child = start(cards);
    const auto report = echoes(cards, noise(3 * mib, 1));
    REQUIRE(report);
    CHECK((report->route == pl::Route::ipc && says(*report, words)));
    CHECK(says(*report, "probe") == (cards[0] == '0'));
  }
}

}  // namespace
}  // namespace test::ipc
