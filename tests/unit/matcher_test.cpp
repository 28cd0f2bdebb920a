#include "transfer/matcher.hpp"

#include <deque>
#include <random>

#include "tests/support/checks.hpp"
#include "transfer/deadlines.hpp"

namespace {

using namespace peerlane::transfer;

TEST_CASE("the matcher agrees with counting each side's halves") {
  std::mt19937 random(1);
  const std::array causes{pl::make_failure(pl::Errc::timeout, "t"),
                          pl::make_failure(pl::Errc::cancelled, "c")};
  struct Posted : Half {
    pl::Failure failed;
  };
  std::array<std::array<std::deque<Posted>, 2>, 3> posted;  // By id and side.
  Matcher matcher(1'000'000);

  for (int round = 0; round < 20'000; ++round) {
    const std::size_t id = random() % 3;
    const std::size_t side = random() % 2;
    std::deque<Posted>& own = posted[id][side];
    std::deque<Posted>& others = posted[id][1 - side];
    if (random() % 3 == 0 && own.size() > others.size()) {
      Posted& waiting = own[others.size() + random() % (own.size() - others.size())];
      if (!waiting.failed) matcher.withdraw(waiting, waiting.failed = causes[random() % 2]);
      continue;
    }
    const Posted* const nth = own.size() < others.size() ? &others[own.size()] : nullptr;
    Posted& half = own.emplace_back();
    half.id = id;
    half.side = side == 0 ? pl::Side::send : pl::Side::receive;
    REQUIRE(matcher.is_awaited(half) == (nth != nullptr));
    const Matcher::Match match = matcher.offer(half);
    REQUIRE((match.failed_turn == (nth != nullptr ? nth->failed : nullptr)));
    REQUIRE(match.partner == (match.failed_turn ? nullptr : nth));
  }
}

TEST_CASE("a half is due for a warning after 30 seconds, and then at its deadline") {
  const pl::Time start{1h};
  std::array<Half, 3> halves;
  for (Half& half : halves) half.posted = start;
  halves[0].deadline = start + 10min;
  halves[1].deadline = start + 5s;
  Deadlines deadlines([] { return pl::never; });
  for (Half& half : halves) deadlines.set(half);

  CHECK(deadlines.pop(start + 4s).half == nullptr);
  const auto next = [&](std::chrono::seconds elapsed) {
    const Deadlines::Due due = deadlines.pop(start + elapsed);
    return std::pair(due.half - halves.data(), due.expired);
  };
  CHECK(next(5s) == std::pair(1L, true));
  CHECK(next(30s) == std::pair(0L, false));
  CHECK(next(30s) == std::pair(2L, false));
  CHECK(deadlines.next_look() == start + 10min);
  CHECK(next(600s) == std::pair(0L, true));
  CHECK(deadlines.next_look() == pl::never);
}

}  // namespace
