// Plans whose halves have their partners in another runtime.
#include <csignal>

#include "tests/peers/support.hpp"

namespace {

using namespace test;

TEST_CASE_FIXTURE(Linked, "two plans, or a plan and plain calls, pair turn by turn") {
  constexpr std::size_t count = 300;
  const pl::Kernel add_on_a = compile(a, "add");
  const pl::Kernel add_on_b = compile(b, "add");
  const pl::Buffer x = upload(a, std::vector(count, 0U));
  const pl::Buffer y = b.allocate(x.size());
  const pl::Plan there_and_back = one.record([&] {
    for (int i = 0; i < 3; ++i) a.launch(add_on_a, {}, x, 1U, count);
    a.send(1, x, to_b);
    a.receive(2, x, to_b);
    for (int i = 0; i < 3; ++i) a.launch(add_on_a, {}, x, 100U, count);
  });
  const auto answer = [&] {
    b.receive(1, y, from_a);
    for (int i = 0; i < 2; ++i) b.launch(add_on_b, {}, y, 10U, count);
    b.send(2, y, from_a);
  };
  const pl::Plan answers = two.record(answer);
  for (int turn = 0; turn < 12; ++turn) {
    const pl::Run run = there_and_back.run();
    turn % 3 == 0 ? answer() : void(answers.run());
    if (turn % 4 == 0) run.get();
  }
  CHECK(download<unsigned>(x) == std::vector(count, 12 * 323U));
}

TEST_CASE_FIXTURE(Linked,
                  "a run that waits for its peer holds back no call of the next that is free") {
  const pl::Kernel add = compile(a, "add");
  const pl::Buffer sent = upload(a, std::vector{0U});
  const pl::Buffer counter = upload(a, std::vector{0U});
  const pl::Plan plan = one.record([&] {
    for (const pl::Buffer& each : {counter, sent}) a.launch(add, {}, each, 1U, std::size_t{1});
    a.send(1, sent, to_b);
  });
  for (int run = 0; run < 3; ++run) plan.run();
  CHECK(download<unsigned>(counter) == std::vector{3U});
  const pl::Buffer y = b.allocate(4);
  for (unsigned run = 1; run <= 3; ++run) {
    b.receive(1, y, from_a);
    CHECK(download<unsigned>(y) == std::vector{run});
  }
}

TEST_CASE_FIXTURE(Parent, "a run whose peer dies fails, and marks what it had yet to compute") {
  const auto child = start("b");
  const pl::Kernel add = compile(device, "add");
  const pl::Buffer x = device.allocate(4);
  const pl::Buffer y = upload(device, std::vector{0U});
  const pl::Plan plan = rt.record([&] {
    device.receive(7, x, {.peer = "b"});
    device.launch(add, {}, x, 1U, std::size_t{1});
    rt.copy(x, y);
  });
  const pl::Run run = plan.run();
  child->signal(SIGKILL);
  REQUIRE(run.wait_for(test_timeout));
  CHECK_FAILS(run.get(), peer_lost, "'b'");
  CHECK_FAILS(download(y), dependency_failed, "peer_lost");
}

}  // namespace
