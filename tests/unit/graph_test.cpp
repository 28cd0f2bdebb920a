// The graph and placement, with no thread: the test plays the device's server.
#include "scheduler/graph.hpp"

#include <deque>

#include "backend/open.hpp"
#include "scheduler/device_state.hpp"
#include "tests/support/checks.hpp"

namespace {

namespace scheduler = peerlane::scheduler;
using pl::device::Work;
using scheduler::Operation;
using scheduler::Role;
using scheduler::Stage;

/// For a server that is never started.
struct NoReports : pl::device::Reporter {
  void finished(Commands /*commands*/, const pl::Failure& /*failure*/) override {}
  void refused(pl::device::Command& /*command*/, const pl::Failure& /*failure*/) override {}
  void lost(const pl::backend::Context& /*context*/, const pl::Failure& /*fault*/) override {}
  void catch_up() override {}
  void recall_servers() noexcept override {}
};

struct Step final : Operation {
  using Operation::Operation;
  [[nodiscard]] std::string describe() const override { return "step"; }
};

struct Graphed : scheduler::Graph::Listener {
  Operation& post(std::uint32_t work, pl::Extent reads, pl::Extent writes,
                  Role role = Role::alone) {
    Step& step = steps.emplace_back(device, work);
    step.role = role;
    step.sequence = steps.size();
    step.touch(region, reads, true, false);
    step.touch(region, writes, false, true);
    graph.admit(step, nullptr);
    graph.run();
    return step;
  }
  /// As its server would.
  void fence(Operation& operation) {
    auto& stream = streams[operation.lane->index];
    if (!stream) stream = device.context->make_stream([] {});
    graph.fenced(operation, stream->record());
    graph.run();
  }
  void finish(Operation& operation) {
    graph.finished(operation);
    graph.run();
  }
  void cancel(Operation& operation) {
    graph.fail(operation, pl::make_failure(pl::Errc::cancelled, "cancelled"));
    graph.run();
  }

  void on_start(Operation& operation) override { started.push_back(&operation); }
  void on_fenced(Operation& /*operation*/) override {}
  void on_aborted(Operation& /*operation*/, const pl::Failure& /*cause*/) override {}
  void on_withdrawn(Operation& /*operation*/, const pl::Failure& /*cause*/) override {}
  void on_settled(Operation& operation) override { settled.push_back(&operation); }
  void on_retired(Operation& /*operation*/) override {}

  static constexpr pl::Extent x{100, 200};
  static constexpr pl::Extent y{200, 300};

  NoReports reports;
  scheduler::Region region;
  std::deque<Step> steps;
  scheduler::DeviceState device{{pl::backend::open(std::vector<std::string>{"host"})[0], {}},
                                {.lane_count = scheduler::Lanes::count(1)},
                                reports};
  std::map<std::size_t, std::unique_ptr<pl::backend::Stream>> streams;
  scheduler::Graph graph{*this};
  std::vector<Operation*> started;
  std::vector<Operation*> settled;
};

TEST_CASE_FIXTURE(Graphed,
                  "dependent work of one sort shares its home lane, and settles in order") {
  Operation& first = post(Work::compute, {}, x);
  Operation& second = post(Work::compute, x, y);
  CHECK(started == std::vector{&first, &second});
  CHECK((second.lane == &device.lanes.home(Work::compute) && second.waits.empty()));
  finish(second);
  CHECK(settled.empty());
  finish(first);
  CHECK(settled == std::vector{&first, &second});
  CHECK((graph.edges() == 0 && graph.in_flight() == 0));
}

TEST_CASE_FIXTURE(Graphed,
                  "work behind another lane starts once that has a fence, on a side lane") {
  Operation& upload = post(Work::upload, {}, x);
  Operation& launch = post(Work::compute, x, {});
  CHECK((launch.stage_reached == Stage::held && upload.fence_wanted));
  CHECK(post(Work::compute, {}, y).lane == &device.lanes.home(Work::compute));
  fence(upload);
  CHECK(device.lanes.is_side_lane(launch.lane));
  CHECK((launch.waits.size() == 1 && launch.waits[0] == upload.fence));
  for (Operation* each : std::vector(started)) finish(*each);
  CHECK(settled.size() == 3);
}

TEST_CASE_FIXTURE(
    Graphed, "a pair is held as one, and a failure runs through it to those who read its bytes") {
  Operation& receive = post(Work::copy, {}, y, Role::follower);
  Operation& reader = post(Work::compute, y, {});
  Operation& source = post(Work::copy, {}, x, Role::follower);
  Operation& send = post(Work::copy, x, {}, Role::lead);
  graph.pair(send, receive);
  graph.run();
  CHECK(started.empty());
  cancel(source);
  for (const Operation* each : {&send, &receive, &reader})
    CHECK(each->failure->code() == pl::Errc::dependency_failed);
  CHECK(graph.edges() == 0);
}

TEST_CASE_FIXTURE(Graphed, "a pair that would wait for itself fails") {
  Operation& receive = post(Work::copy, {}, x, Role::follower);
  Operation& send = post(Work::copy, {}, x, Role::lead);
  graph.pair(send, receive);
  graph.run();
  CHECK_FAILS(pl::raise(send.failure), invalid_argument, "cycle");
  CHECK((started.empty() && settled.size() == 2));
}

TEST_CASE_FIXTURE(Graphed, "work behind a cancelled half still waits for what that waited for") {
  Operation& oldest = post(Work::copy, {}, x, Role::follower);
  Operation& cancelled = post(Work::copy, {}, x, Role::follower);
  Operation& fill = post(Work::compute, {}, x);
  cancel(cancelled);
  CHECK((started.empty() && settled == std::vector{&cancelled}));
  cancel(oldest);
  CHECK((started == std::vector{&fill} && !fill.failure));
  finish(fill);
}

}  // namespace
