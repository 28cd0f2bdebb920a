#include "tests/model/campaign.hpp"
#include "tests/model/player.hpp"
#include "tests/support/rig.hpp"

namespace {

using namespace test;

TEST_CASE("random programs keep the promises") {
  std::shared_ptr<LocalNode> node;
  std::optional<model::Player> player;
  const auto open = [&](std::uint64_t world) {
    player.reset();
    Pair pair(model::limits_for(world));
    node = pair.node;
    player.emplace(std::move(pair.rt));
  };
  model::run_programs(
      scaled(160), {.devices = rig().devices.size(), .embedded = !rig().through_node},
      {open, [&](const auto& program, auto limit) { return player->play(program, limit); }});
}

}  // namespace
