// Random programs in two processes. A pair of runtimes that take no part carries orders and
// results.
#include "tests/model/campaign.hpp"
#include "tests/model/player.hpp"
#include "tests/peers/support.hpp"

namespace {

using namespace test;

struct Order {
  model::Text address{};  ///< If there is one, open a runtime that calls it; else play.
  std::uint64_t world = 0;
  model::Program program{};
  std::chrono::seconds test_timeout{};
};

template <class Plain>
void tell(const pl::Runtime& rt, const char* peer, const Plain& value) {
  rt.send_message(1, std::as_bytes(std::span(&value, 1)), {.peer = peer}).get();
}

template <class Plain>
Plain hear(const pl::Runtime& rt, const char* peer) {
  return rt.receive_message(1, {.peer = peer}).get().as<Plain>()[0];
}

/// Two devices of the one kind, so that there are local pairs too.
pl::RuntimeOptions options_in(std::uint64_t world, const std::string& device, const char* name) {
  return {.devices = {device, device},
          .limits = model::limits_for(world, usual_limits()),
          .name = name,
          .secret = secret,
          .peer_timeout = 3 * test_timeout};
}

TEST_CASE("random programs keep the promises across processes") {
  const Parent parent{.rt = pl::Runtime(Parent::options(3 * test_timeout))};
  const std::unique_ptr<Child> child = parent.start("b", "model");
  std::optional<model::Player> player;
  const auto open = [&](std::uint64_t world) {
    player.reset();
    pl::RuntimeOptions options = options_in(world, rig().devices[0], "a");
    options.listen = "tcp://127.0.0.1:0";
    pl::Runtime rt(options);
    rt.add_peer("b");
    tell(parent.rt, "b", Order{.address = model::text_of(rt.address()), .world = world});
    player.emplace(std::move(rt), 0, "b");
  };
  const auto play = [&](const model::Program& program, std::chrono::seconds limit) {
    tell(parent.rt, "b", Order{.program = program, .test_timeout = limit});
    model::History history = player->play(program, limit);
    history.merge(hear<model::History>(parent.rt, "b"), program, 1);
    return history;
  };
  model::run_programs(scaled(160), {.runtimes = 2}, {open, play});
}

}  // namespace

void test::play_programs(const pl::Runtime& rt, const std::string& device) {
  const Setting quiet("PEERLANE_LOG", "off");
  for (std::optional<model::Player> player;;) {
    const auto order = hear<Order>(rt, "a");
    if (order.address[0] == '\0' && player) {
      tell(rt, "a", player->play(order.program, order.test_timeout));
      continue;
    }
    player.reset();
    pl::Runtime next(options_in(order.world, device, "b"));
    next.add_peer("a", order.address.data());
    player.emplace(std::move(next), 1, "a");
  }
}
