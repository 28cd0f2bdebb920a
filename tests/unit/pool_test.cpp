#include "memory/pool.hpp"

#include <random>
#include <thread>

#include "backend/open.hpp"
#include "tests/support/checks.hpp"

namespace {

using peerlane::memory::Pool;
using test::mib;

Pool make_pool(std::uint64_t max_bytes) {
  return {pl::backend::open(std::vector<std::string>{"host"})[0], pl::backend::Space::device,
          max_bytes, 256};
}

TEST_CASE("blocks never overlap, and all come back") {
  Pool pool = make_pool(256 * mib);
  std::mt19937 random(1);
  std::map<pl::Address, std::uint64_t> live;
  for (int round = 0; round < test::scaled(20'000); ++round) {
    if (random() % 200 < live.size()) {
      const auto gone = std::next(live.begin(), static_cast<long>(random() % live.size()));
      pool.release(gone->first);
      REQUIRE(pool.block_at(gone->first).empty());
      live.erase(gone);
      continue;
    }
    const std::uint64_t size = 1 + random() % (1U << random() % 23);
    const pl::Address block = pool.allocate(size);
    REQUIRE(block != 0);
    REQUIRE(pool.block_at(block + size - 1).begin == block);
    const auto [at, is_new] = live.emplace(block, size);
    REQUIRE(is_new);
    if (at != live.begin()) REQUIRE(std::prev(at)->first + std::prev(at)->second <= block);
    if (std::next(at) != live.end()) REQUIRE(block + size <= std::next(at)->first);
  }
  for (const auto& [block, size] : live) pool.release(block);
  CHECK(pool.usage().bytes_in_use == 0);
  pool.trim();
  CHECK(pool.usage().reserved_bytes == 0);
}

TEST_CASE("a small block does not settle in a huge slab") {
  Pool pool = make_pool(256 * mib);
  pool.release(pool.allocate(200 * mib));
  CHECK(pool.allocate(1) != 0);
  pool.trim();
  CHECK(pool.usage().reserved_bytes == 2 * mib);
}

TEST_CASE("a block of ever-changing size leaves at most twice the largest reserved") {
  for (const bool exactly : {false, true}) {
    for (const bool growing : {false, true}) {
      Pool pool = make_pool(4096 * mib);
      std::mt19937 random(1);
      std::uint64_t peak = 8 * mib;
      for (std::uint64_t step = 1; step <= 300; ++step) {
        const std::uint64_t size = growing ? step * 300'000 : 1 + random() % (80 * mib);
        peak = std::max(peak, size);
        pool.release(exactly ? pool.allocate_exactly(size) : pool.allocate(size));
        REQUIRE(pool.usage().reserved_bytes <= 2 * peak);
      }
    }
  }
}

TEST_CASE("a loop whose phases need three times its peak comes to reuse its slabs") {
  Pool pool = make_pool(4096 * mib);
  int fresh = 0;  // A new slab reads as zeros.
  for (int round = 0; round < 12; ++round) {
    if (round == 8) fresh = 0;
    for (const std::uint64_t size : {2 * mib, 256 * mib, 16 * mib}) {
      std::vector<pl::Address> blocks(256 * mib / size);
      for (pl::Address& block : blocks) {
        block = pool.allocate(size);
        fresh += std::exchange(*static_cast<char*>(pl::pointer_to(block)), 1) == 0 ? 1 : 0;
      }
      for (const pl::Address block : blocks) pool.release(block);
      REQUIRE(pool.usage().reserved_bytes <= 512 * mib);
    }
  }
  CHECK(fresh == 0);
}

TEST_CASE("idle slabs go back by themselves, and those that are held or reused stay") {
  Pool pool = make_pool(256 * mib);
  const auto byte_of = [](pl::Address block) { return static_cast<char*>(pl::pointer_to(block)); };
  const pl::Address held = pool.allocate(1);
  const pl::Address reused = pool.allocate(4 * mib);
  *byte_of(held) = *byte_of(reused) = 1;
  const std::array idle{pool.allocate(100 * mib), pool.allocate_exactly(3 * mib)};
  for (const pl::Address block : {reused, idle[0], idle[1]}) pool.release(block);
  CHECK(test::eventually([&] {
    const pl::Address block = pool.allocate(4 * mib);
    REQUIRE(*byte_of(block) == 1);
    pool.release(block);
    std::this_thread::sleep_for(test::a_while);
    return pool.usage().reserved_bytes == 6 * mib;
  }));
  CHECK(*byte_of(held) == 1);

  // The peak that has gone idle no longer sets the bound.
  for (std::uint64_t size = 2; size <= 20; size += 2) pool.release(pool.allocate(size * mib));
  CHECK(pool.usage().reserved_bytes <= 42 * mib);
}

TEST_CASE("a limit that is no multiple of a slab can be used to its last byte") {
  Pool pool = make_pool(1000);
  CHECK(pool.allocate(1001) == 0);
  const pl::Address all = pool.allocate(1000);
  CHECK(all != 0);
  CHECK(pool.allocate(1) == 0);
}

}  // namespace
