// What the movers ask of the driver.

#include "base/failure.hpp"
#include "tests/simulated/setup.hpp"
#include "tests/support/rig.hpp"

namespace {

using namespace test;

TEST_SUITE_BEGIN("driver");

/// Every third block of 64 bytes, in no order.
pl::Buffer scattered(const pl::Buffer& pool) {
  std::vector<std::uint64_t> indices(pool.size() / 192);
  for (std::size_t i = 0; i < indices.size(); ++i) indices[i] = i * 7 % indices.size() * 3;
  return pool.blocks(64, indices);
}

TEST_CASE("a scattered transfer is one kernel, and its tables are uploaded once") {
  const Pair pair;
  const pl::Buffer x = scattered(pair.a.allocate(192'000));
  const pl::Buffer y = scattered(pair.b.allocate(192'000));
  const Data data = noise(x.size(), 1);
  pair.a.write(x, data).get();
  const std::uint64_t launches = sim::call_count("cuLaunchKernel");
  const std::uint64_t uploads = sim::call_count("cuMemcpyHtoDAsync");
  for (int i = 0; i < 5; ++i) pair.rt.copy(x, y).get();
  CHECK(sim::call_count("cuLaunchKernel") == launches + 5);
  CHECK(sim::call_count("cuMemcpyHtoDAsync") == uploads + 1);
  CHECK(holds(y, data));
}

TEST_CASE("small transfers that become ready together share kernels and fences") {
  const Pair pair;
  const pl::Buffer x = pair.a.allocate(64'000);
  const pl::Buffer y = pair.b.allocate(x.size());
  const Data data = noise(x.size(), 1);
  const pl::Buffer fresh = upload(pair.b, data);
  pair.a.receive(1, x);
  for (std::uint64_t at = 0; at < x.size(); at += 64)
    pair.rt.copy(x.slice(at, 64), y.slice(at, 64));
  pair.b.send(1, fresh, {.route = pl::Route::staged});
  CHECK(holds(y, data));
  const auto calls = sim::call_count("cuLaunchKernel") + sim::call_count("cuMemcpyPeerAsync") +
                     sim::call_count("cuEventRecord");
  CHECK(calls < 500);
}

TEST_CASE("between GPUs, wide rows go by the copy engines") {
  const Pair pair;
  const pl::Buffer x = pair.a.allocate(8 * mib).strided({4, 200}, {2 * mib, 8192}, 4096);
  const pl::Buffer y = pair.b.allocate(8 * mib).strided({800}, {5000}, 4096);
  const Data data = noise(x.size(), 1);
  pair.a.write(x, data);
  CHECK(pair.rt.copy(x, y).get().mover == pl::Mover::copy_3d);
  CHECK(sim::call_count("cuMemcpy3DPeerAsync") == 1);
  CHECK(holds(y, data));
}

TEST_CASE("peer access that drops only a kernel's writes is found out") {
  simulate({.lying = {{0, 1}}, .copies_bypass_peer_access = true});
  const Pair pair;
  CHECK(pair.rt.route(pair.a, pair.b).route == pl::Route::staged);
  CHECK(pair.rt.route(pair.b, pair.a).route == pl::Route::direct);
}

TEST_CASE("without a usable NVRTC every view still moves, and the report says so") {
  simulate({.nvrtc_lead = 1000});
  const Setting level("PEERLANE_LOG", "warning");
  const Pair pair;
  const pl::Buffer x = scattered(pair.a.allocate(19'200));
  const pl::Buffer y = pair.b.allocate(x.size());
  pair.a.fill(x, std::uint8_t{7});
  const std::string log = stderr_of([&] {
    for (int i = 0; i < 2; ++i) {
      const pl::Report report = pair.rt.copy(x, y).get();
      CHECK((report.mover == pl::Mover::batch && report.reason.find("NVRTC") != std::string::npos));
    }
  });
  CHECK(std::count(log.begin(), log.end(), '\n') == 1);
  CHECK(holds(y, repeated(y.size(), 7)));
}

TEST_CASE("a full GPU reads a table from pinned memory, and those have a limit") {
  simulate({.memory_bytes = 5 * mib});
  const Pair pair({.view_table_bytes = 2 * mib});
  const pl::Buffer pool = pair.a.allocate(4 * mib).slice(0, 192'000);
  const Data data = noise(64'000, 1);
  std::vector<pl::Buffer> views;
  CHECK_FAILS(
      [&] {
        while (views.size() < 1000) pair.a.write(views.emplace_back(scattered(pool)), data).get();
      }(),
      out_of_memory, "view_table_bytes");
  views.clear();
  pool.clear_failure();
  CHECK(holds(scattered(pool), data));
  CHECK(pair.rt.stats().view_uploads == 0);
}

TEST_CASE("the memory of dropped tables serves larger ones") {
  const Pair pair({.view_table_bytes = 4 * mib});
  const pl::Buffer pool = pair.a.allocate(8);
  for (const std::size_t count : {200'000UL, 800'000UL}) {
    std::vector<int> indices(count);
    for (std::size_t i = 0; i < count; i += 3) indices[i] = 5;
    // The server may hold the last view for a moment more.
    CHECK(eventually(
        [&] { return !pl::attempt([&] { pair.a.read(pool.blocks(1, indices)).get(); }); }));
  }
}

TEST_CASE("copy kernels take no more blocks than their limit") {
  const Pair pair({.copy_sms = 3});
  const pl::Buffer x = scattered(pair.a.allocate(3 * mib));
  const pl::Buffer y = pair.a.allocate(x.size());
  pair.a.fill(x, std::uint8_t{7});
  for (std::uint64_t at = 0; at < x.size(); at += 512)
    pair.rt.copy(x.slice(at, 512), y.slice(at, 512));
  CHECK(holds(y, repeated(y.size(), 7)));
  CHECK(sim::largest_grid() == 3);
}

TEST_SUITE_END();

}  // namespace
