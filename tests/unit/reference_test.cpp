// The model test's own parts: a reference that let anything pass would prove nothing.
#include "tests/model/reference.hpp"
#include "tests/model/player.hpp"
#include "tests/support/checks.hpp"

namespace {

TEST_CASE("the reference rejects a history with one outcome or one byte changed") {
  const test::Setting quiet("PEERLANE_LOG", "off");
  model::Player player(pl::Runtime({.devices = {"host", "host"}}));
  int changed_bytes = 0;
  int noticed_bytes = 0;
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    const model::Program program = model::generate(seed, {});
    model::History history = player.play(program, test::test_timeout);
    REQUIRE(judge(program, history) == "");
    for (std::size_t at = 0; at < program.size(); ++at) {
      if (!program[at].is_operation() || program[at].drops_future) continue;
      CAPTURE(seed);
      CAPTURE(at);
      model::Outcome& outcome = history.steps[at];
      const model::Outcome real = outcome;
      outcome.error = real.error ? std::nullopt : std::optional(pl::Errc::cancelled);
      // Either end of these two may be right.
      if (!program[at].timeout && !program.races(at) && !program.races(at + 1))
        CHECK(judge(program, history) != "");
      outcome = real;
      if (real.cells.size() == 0) continue;
      ++outcome.cells.items[0].last;
      ++changed_bytes;
      noticed_bytes += judge(program, history).empty() ? 0 : 1;
      outcome = real;
    }
  }
  CHECK(noticed_bytes > changed_bytes * 9 / 10);  // Fresh memory may hold anything.
}

TEST_CASE("a program is shortened to the steps that matter") {
  const model::Program shortest =
      shorten(model::generate(1, {}),
              [](const model::Program& program) { return program.find(3) && program.find(17); });
  REQUIRE(shortest.size() == 2);
  CHECK(shortest[0].label == 3);
  CHECK(shortest[1].label == 17);
}

}  // namespace
