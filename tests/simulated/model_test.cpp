#include <random>

#include "tests/model/campaign.hpp"
#include "tests/model/player.hpp"
#include "tests/simulated/setup.hpp"
#include "tests/support/rig.hpp"

namespace {

using namespace test;

TEST_SUITE_BEGIN("driver");

constexpr int gpus_of_model = 8;

sim::Config random_machine(std::mt19937_64& random) {
  sim::Config machine{.gpus = gpus_of_model, .seed = random()};
  const std::uint64_t odds = 3 + random() % 10;
  for (int from = 0; from < machine.gpus; ++from) {
    for (int to = 0; to < machine.gpus; ++to) {
      const std::uint64_t choice = from != to ? random() % odds : odds;
      if (choice < 2)
        (choice == 0 ? machine.without_peer_access : machine.lying).insert({from, to});
    }
  }
  if (random() % 4 == 0) machine.max_peers = static_cast<int>(random() % 7);
  if (random() % 2 == 0) machine.connections = 1 << random() % 4;
  machine.lies_only_about_vmm = random() % 3 == 0;
  return machine;
}

/// Mostly one for each GPU. A name makes the pools VMM.
pl::RuntimeOptions random_devices(std::mt19937_64& random) {
  pl::RuntimeOptions options{.limits = model::limits_for(random()),
                             .name = random() % 2 == 0 ? "a" : ""};
  for (int gpu = 0; gpu < gpus_of_model; ++gpu) {
    const std::uint64_t choice = random() % 12;
    options.devices.push_back(choice == 0   ? "host"
                              : choice == 1 ? fmt::format("cuda:{}/private", gpu)
                                            : fmt::format("cuda:{}", choice == 2 ? 0 : gpu));
  }
  return options;
}

TEST_CASE("random programs keep the promises on 8 GPUs of any topology") {
  std::optional<model::Player> player;
  const auto open = [&](std::uint64_t world) {
    player.reset();
    CHECK(eventually([] { return sim::live_objects() == 0; }));
    std::mt19937_64 random(world);
    sim::reset(random_machine(random));
    player.emplace(pl::Runtime(random_devices(random)));
  };
  model::run_programs(
      scaled(160), {.devices = gpus_of_model},
      {open, [&](const auto& program, auto limit) { return player->play(program, limit); }});
}

TEST_SUITE_END();

}  // namespace
