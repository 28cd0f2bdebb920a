// Clusters, cooperative and programmatic launches, grids from a buffer, and profiles.

#include <thread>
#include "tests/support/checks.hpp"
#include "tests/support/kernels.hpp"
#include "tests/support/rig.hpp"

namespace {

using namespace test;

const pl::KernelSource count_blocks{.source = R"(
  __global__ void count(unsigned* x) {
    cudaGridDependencySynchronize();
    if (threadIdx.x == 0) atomicAdd(x, 1u + 100 * blockIdx.y + 10000 * blockIdx.z);
  })",
                                    .entry = "count"};

TEST_CASE_FIXTURE(Pair, "clusters and cooperative grids are checked, also on a cache hit") {
  const pl::DeviceInfo info = a.info();
  const pl::Buffer x = upload(a, std::vector{0U});
  const std::size_t n = 0;
  for (int round = 0; round < 2; ++round) {
    const pl::Kernel add = compile(a, "add");
    if (info.features.clusters) {
      a.launch(a.compile(count_blocks), {.grid = {4, 6}, .cluster = {2, 3}}, x);
      CHECK_FAILS(a.launch(add, {.grid = {4, 5}, .cluster = {2, 3}}, x, 1U, n), invalid_argument,
                  "4 x 5 x 1", "2 x 3 x 1");
      CHECK_FAILS(a.launch(add, {.grid = 64, .cluster = 64}, x, 1U, n), invalid_argument,
                  "64 x 1 x 1", "from 1 to");
      CHECK_FAILS(a.launch(add, {.cluster = 0}, x, 1U, n), invalid_argument, "0 x 1 x 1");
      CHECK_FAILS(a.launch(add, {.cluster = {1UL << 32, 1UL << 32}}, x, 1U, n), invalid_argument,
                  "4294967296");
    } else {
      CHECK_FAILS(a.launch(add, {.grid = 2, .cluster = 2}, x, 1U, n), invalid_argument,
                  "no clusters");
    }
    if (info.features.cooperative_launch) {
      // With all the shared memory, each multiprocessor holds one block.
      pl::Shape shape{
          .grid = info.multiprocessors, .shared_bytes = info.max_shared_bytes, .cooperative = true};
      a.launch(add, shape, x, 10U, std::size_t{1});
      ++shape.grid.x;
      CHECK_FAILS(a.launch(add, shape, x, 1U, n), invalid_argument,
                  std::to_string(shape.grid.x) + " blocks",
                  "at most " + std::to_string(info.multiprocessors));
    } else {
      CHECK_FAILS(a.launch(add, {.cooperative = true}, x, 1U, n), invalid_argument,
                  "no cooperative");
    }
  }
  CHECK(download<unsigned>(x)[0] == (info.features.clusters ? 2 * (24 + 4 * 1500) : 0) +
                                        (info.features.cooperative_launch ? 20 : 0));
}

TEST_CASE_FIXTURE(Pair, "programmatic launches keep their order, and each settles by itself") {
  if (a.info().name != "host" && !a.info().features.programmatic_launch)
    return skip("it needs sm_90 or later");
  const pl::Kernel count = a.compile(count_blocks);
  const pl::Buffer x = upload(a, std::vector{0U});
  const pl::Buffer y = b.allocate(4);
  for (unsigned i = 1; i <= 400; ++i) {
    const auto launched = a.launch(count, {.programmatic = i % 7 != 0}, x);
    if (i % 190 == 0) launched.get();
    if (i == 300) rt.copy(x, y);
  }
  CHECK(download<unsigned>(y)[0] == 300);
  CHECK(download<unsigned>(x)[0] == 400);
}

TEST_CASE_FIXTURE(Pair,
                  "a grid from a buffer holds back only its launch and what depends on that") {
  const pl::Kernel count = a.compile(count_blocks);
  const pl::Buffer grid = a.allocate(12);
  const pl::Buffer x = upload(a, std::vector{0U});
  const pl::Buffer other = upload(a, std::vector{0U});
  a.receive(1, grid);
  const auto launched = a.launch_indirect(count, grid, {.block = 32}, x);
  const auto result = a.read(x);
  a.fill(grid, 0U);
  a.launch(count, {}, other).get();
  CHECK_FALSE(launched.wait_for(a_while));
  b.send(1, upload(b, std::vector{3U, 2U, 2U}));
  CHECK(result.get().as<unsigned>()[0] == 12 + 6 * 100 + 6 * 10000);
  a.launch_indirect(count, grid, {}, other).get();
  CHECK(download<unsigned>(other)[0] == 1);
}

TEST_CASE_FIXTURE(Pair, "a grid from a buffer is checked, and its failure reaches the launch") {
  const pl::Kernel count = a.compile(count_blocks);
  const pl::Buffer grid = upload(a, std::vector{1U, 70000U, 1U});
  const pl::Buffer x = upload(a, std::vector{0U});
  CHECK_FAILS(a.launch_indirect(count, grid.slice(0, 8), {}, x), invalid_argument, "8 bytes", "12");
  CHECK_FAILS(a.launch_indirect(count, grid, {.grid = 2}, x), invalid_argument, ".grid");
  CHECK_FAILS(a.launch_indirect(count, grid, {.block = 2048}, x), invalid_argument, "2048");
  CHECK_FAILS(a.launch_indirect(count, grid, {}, x).get(), invalid_argument, "70000", "65535");
  CHECK_FAILS(a.read(x).get(), dependency_failed, "70000");
  x.clear_failure();

  const pl::Transfer late = a.receive(1, grid);
  const auto launched = a.launch_indirect(count, grid, {}, x);
  late.cancel();
  CHECK_FAILS(launched.get(), dependency_failed, "cancelled");
  CHECK_FAILS(late.get(), cancelled);
  CHECK_NOTHROW(a.sync());
}

TEST_CASE_FIXTURE(Pair, "profiles nest, cover their launches, and wait for nothing") {
  Latch latch(a);
  const pl::Kernel add = compile(a, "add");
  const pl::Buffer x = upload(a, std::vector{0U});
  const pl::Buffer y = a.allocate(4);
  const auto began = std::chrono::steady_clock::now();
  const pl::Profile outer = a.start_profile();
  const pl::Profile inner = a.start_profile();
  latch.stall(x);
  const auto inner_time = inner.end();
  a.receive(1, y);
  a.launch(add, {}, y, 1U, std::size_t{1});
  const auto outer_time = outer.end();
  CHECK_FAILS(outer.end(), invalid_argument, "ended already");
  CHECK_FAILS(pl::Profile().end(), invalid_argument, "Profile is empty");

  CHECK_FALSE(inner_time.wait_for(a_while));
  latch.open();
  CHECK(inner_time.get() >= a_while * 0.99);
  CHECK_FALSE(outer_time.wait_for(a_while));
  b.send(1, upload(b, std::vector{1U}));
  CHECK(outer_time.get() >= inner_time.get() + a_while * 0.99);
  CHECK(outer_time.get() <= (std::chrono::steady_clock::now() - began) * 1.01);
}

TEST_CASE_FIXTURE(Pair, "a profile leaves out the launches before its start and after its end") {
  Latch before(a);
  Latch after(a);
  const pl::Kernel stall = compile(a, "stall");
  const pl::Kernel add = compile(a, "add");
  const pl::Buffer x = upload(a, std::vector{0U});
  before.stall(x);
  const pl::Profile profile = a.start_profile();
  a.launch(add, {}, x, 1U, std::size_t{1});
  const auto time = profile.end();
  a.launch(stall, {}, after.flags(), x, 0U, std::size_t{0});
  std::this_thread::sleep_for(a_while);
  const auto opened = std::chrono::steady_clock::now();
  before.open();
  CHECK(time.wait_for(test_timeout));
  after.open();
  CHECK(time.get() <= std::chrono::steady_clock::now() - opened);
  a.sync();
}

TEST_CASE_FIXTURE(Pair, "a launch that races the end of a profile does not wait for it") {
  const pl::Kernel add = compile(a, "add");
  const pl::Buffer x = a.allocate(4);
  const pl::Buffer y = upload(a, std::vector{0U});
  for (int round = 0; round < scaled(100); ++round) {
    const pl::Transfer never = a.receive(1, x);
    const pl::Profile profile = a.start_profile();
    a.launch(add, {}, x, 1U, std::size_t{1});
    std::thread ender([&] { (void)profile.end(); });
    pl::Future<void> last;
    for (int i = 0; i < 50; ++i) last = a.launch(add, {}, y, 1U, std::size_t{1});
    ender.join();
    CHECK(last.wait_for(test_timeout));
    never.cancel();
  }
}

TEST_CASE_FIXTURE(Pair, "an empty grid from a buffer clears no mark") {
  const pl::Buffer x = a.allocate(4);
  a.receive(1, x).cancel();
  a.launch_indirect(a.compile(count_blocks), upload(a, std::vector{0U, 1U, 1U}), {}, pl::out(x));
  CHECK_FAILS(a.read(x).get(), dependency_failed, "cancelled");
}

TEST_CASE_FIXTURE(Pair, "a failed launch fails the open profiles, and no other") {
  const pl::Kernel add = compile(a, "add");
  const pl::Buffer x = a.allocate(4);
  const pl::Transfer never = a.receive(1, x);
  const pl::Profile outer = a.start_profile();
  const auto before = a.start_profile().end();
  const pl::Profile inner = a.start_profile();
  a.launch(add, {}, x, 1U, std::size_t{1});
  const auto ended_first = inner.end();
  (void)a.start_profile();
  const pl::Profile after = a.start_profile();
  never.cancel();
  CHECK_FAILS(ended_first.get(), dependency_failed, "cancelled");
  CHECK_FAILS(outer.end().get(), dependency_failed, "cancelled");
  CHECK_NOTHROW(before.get());
  CHECK_NOTHROW(after.end().get());

  const pl::Profile refused = a.start_profile();
  a.launch(add, {}, x, 1U, std::size_t{1});
  CHECK_FAILS(refused.end().get(), dependency_failed, "cancelled");

  std::vector<pl::Profile> open;
  CHECK_FAILS(
      [&] {
        while (true) open.push_back(a.start_profile());
      }(),
      resource_limit, "256");
}

}  // namespace
