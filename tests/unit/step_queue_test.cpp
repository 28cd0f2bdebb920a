#include "device/step_queue.hpp"

#include <doctest/doctest.h>

#include <array>
#include <random>

namespace {

using namespace std::chrono_literals;
using peerlane::device::StepQueue;

/// Plays the stream and its callers. Steps are queued only within a call that reserves a seat.
struct SteppedStream {
  StepQueue::ReservationPtr post(const void* group, std::uint64_t bytes, bool is_flood) {
    StepQueue::ReservationPtr seat = queue.reserve(group, bytes, is_flood, now);
    for (; queue.lacks_step(); ++parked) queue.add_step();
    return seat;
  }

  void fill(const StepQueue::ReservationPtr& seat, std::uint64_t bytes) {
    peerlane::device::Move move{};
    move.to.range = move.from.range = {0, bytes};
    queue.fill(seat, &move, now);
  }

  void run() {
    queue.close_groups(now);
    for (; auto due = queue.take_with_step(false); --parked) moved += due->round.take_all().size();
    while (queue.take_spare_step()) --parked;
    REQUIRE(parked >= 0);
  }

  StepQueue queue;
  peerlane::Time now{};
  int parked = 0;
  std::size_t moved = 0;
};

}  // namespace

TEST_CASE_FIXTURE(SteppedStream, "a move that is due does not wait for an earlier seat") {
  const auto first = post(nullptr, 8, false);
  fill(post(nullptr, 8, false), 8);
  run();
  CHECK(moved == 1);
  CHECK(parked == 1);
  queue.fill(first, nullptr, now);
  run();
  CHECK(moved == 1);
  CHECK(parked == 0);
}

TEST_CASE_FIXTURE(SteppedStream, "a flood of small moves shares one step") {
  for (int i = 0; i < 10; ++i) fill(post(this, 8, true), 8);
  CHECK(parked == 1);
  now += 1ms;
  run();
  CHECK(moved == 10);
  CHECK(parked == 0);
}

TEST_CASE_FIXTURE(SteppedStream, "a group whose last seat is filled late needs no second step") {
  const auto late = post(this, 8, false);
  fill(post(this, 8, false), 8);
  now += 1s;
  run();
  fill(late, 8);
  run();
  CHECK(moved == 2);
  CHECK(parked == 0);
}

TEST_CASE("seats that are filled or left in any order need no later step, and leave none parked") {
  for (unsigned seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    SteppedStream stream;
    std::vector<std::pair<StepQueue::ReservationPtr, std::uint64_t>> seats;
    std::size_t filled = 0;
    for (int turn = 0; turn < 200 || !seats.empty(); ++turn) {
      stream.now += random() % (seed % 2 == 0 ? 20 : 2000) * 1us;
      if (turn < 200 && (seats.empty() || random() % 2 == 0)) {
        const std::uint64_t bytes = std::array{8U, 1U << 20, 40U << 20}[random() % 3];
        const void* const group = random() % 2 == 0 ? &stream : nullptr;
        seats.emplace_back(stream.post(group, bytes, random() % 2 == 0), bytes);
        continue;
      }
      std::swap(seats[random() % seats.size()], seats.back());
      const auto [seat, bytes] = seats.back();
      seats.pop_back();
      if (random() % 4 == 0) {
        stream.queue.fill(seat, nullptr, stream.now);
      } else {
        stream.fill(seat, bytes);
        ++filled;
      }
      if (random() % 3 == 0) stream.run();
    }
    stream.now += 1s;
    stream.run();
    REQUIRE(stream.moved == filled);
    REQUIRE(stream.parked == 0);
  }
}
