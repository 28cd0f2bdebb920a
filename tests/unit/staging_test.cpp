#include "transfer/transports/staging.hpp"

#include <atomic>
#include <deque>
#include <random>
#include <set>
#include <thread>

#include "backend/open.hpp"
#include "tests/support/checks.hpp"

namespace {

using peerlane::transfer::RecentStages;
using peerlane::transfer::Staging;
using StageMemory = RecentStages::Memory;

/// Its stages take at most 8 MiB.
Staging make_staging() {
  const pl::device::Site site{pl::backend::open(std::vector<std::string>{"host"})[0], {}};
  return {{&site, 1}, {.staging_bytes = test::mib}};
}

void fill_with_idle_stages(Staging& staging) {
  std::vector<StageMemory> held(staging.max_stage_bytes / RecentStages::max_bytes);
  for (StageMemory& each : held) REQUIRE((each = staging.stage_on_host(RecentStages::max_bytes)));
}

TEST_CASE("a small stage serves again, but never two holders at once") {
  Staging staging = make_staging();
  const std::weak_ptr first = staging.stage_on_host(1000);
  const StageMemory second = staging.stage_on_host(1000);
  CHECK((first.lock() == second));

  std::mt19937 random(1);
  std::deque<std::pair<StageMemory, std::uint64_t>> held;
  std::set<const std::byte*> taken;  // In units of 256 bytes.
  for (int round = 0; round < 20'000; ++round) {
    if (random() % 100 < held.size()) {
      const auto gone = held.begin() + static_cast<long>(round % 8 == 0 ? held.size() / 2 : 0);
      for (std::uint64_t at = 0; at < gone->second; at += 256) taken.erase(gone->first.get() + at);
      held.erase(gone);
      continue;
    }
    const std::uint64_t bytes = round % 16 == 0 ? 1 + random() % 4096 : 1000;
    const StageMemory& stage = held.emplace_back(staging.stage_on_host(bytes), bytes).first;
    REQUIRE((stage && stage != second));
    for (std::uint64_t at = 0; at < bytes; at += 256)
      REQUIRE(taken.insert(stage.get() + at).second);
  }
}

TEST_CASE("idle small stages go back at a trim, or else by themselves") {
  Staging staging = make_staging();
  const std::weak_ptr trimmed = staging.stage_on_host(1000);
  CHECK_FALSE(trimmed.expired());
  staging.trim();
  CHECK(trimmed.expired());

  const std::weak_ptr left = staging.stage_on_host(1000);
  CHECK(test::eventually([&] { return left.expired(); }));
}

TEST_CASE("a pool that is full of idle small stages refuses no large one, nor two at once") {
  Staging staging = make_staging();
  fill_with_idle_stages(staging);
  CHECK((staging.stage_on_host(staging.max_stage_bytes) != nullptr));

  for (int round = 0; round < 20; ++round) {
    fill_with_idle_stages(staging);
    std::atomic<int> arrived{0};
    const auto ask = [&] {
      for (++arrived; arrived < 2;) std::this_thread::yield();
      return staging.stage_on_host(test::mib);
    };
    StageMemory others;
    std::thread other([&] { others = ask(); });
    const StageMemory own = ask();
    other.join();
    REQUIRE((own && others));
  }
}

}  // namespace
