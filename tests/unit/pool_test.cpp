#include "memory/pool.hpp"

#include <random>

#include "backend/open.hpp"
#include "tests/support/checks.hpp"

namespace {

using peerlane::memory::Pool;
using test::mib;

Pool make_pool(std::uint64_t limit) {
  return {pl::backend::open(std::vector<std::string>{"host"})[0], pl::backend::Space::device, limit,
          256};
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

TEST_CASE("a limit that is no multiple of a slab can be used to its last byte") {
  Pool pool = make_pool(1000);
  CHECK(pool.allocate(1001) == 0);
  const pl::Address all = pool.allocate(1000);
  CHECK(all != 0);
  CHECK(pool.allocate(1) == 0);
}

}  // namespace
