#include "tests/model/campaign.hpp"

#include <cstdio>
#include <map>
#include <random>

#include "base/environment.hpp"
#include "tests/model/reference.hpp"
#include "tests/support/checks.hpp"

namespace model {
namespace {

std::uint64_t setting(const char* name, std::uint64_t usual) {
  const std::string text = pl::environment(name);
  return text.empty() ? usual : std::stoull(text);
}

void print_failure(const char* title, const std::string& fault, const Program& program,
                   const History& history) {
  std::printf("%s: %s\n%s", title, fault.c_str(), describe(program, history).c_str());
  std::fflush(stdout);
}

/// A fault may need luck, so each shorter program gets several tries.
void print_shortened(const Program& program, const World& world) {
  const Time end = std::chrono::steady_clock::now() + 60s;
  std::string fault;
  const auto last = std::make_unique<History>();
  const Program shortest = shorten(program, [&](const Program& shorter) {
    for (int tries = 0; tries < 8 && std::chrono::steady_clock::now() < end; ++tries) {
      if (tries == 0 || shorter.closing()) world.open(shorter.seed / programs_per_world);
      const History history = world.play(shorter, 2s);
      if (std::string found = judge(shorter, history); !found.empty()) {
        fault = std::move(found);
        *last = history;
        return true;
      }
    }
    return false;
  });
  if (!fault.empty()) print_failure("Shortened", fault, shortest, *last);
}

}  // namespace

pl::Limits limits_for(std::uint64_t world, pl::Limits usual) {
  std::mt19937_64 random(world);
  if (random() % 2 == 0) usual.staging_bytes = 16 * test::kib;
  if (random() % 4 == 0) usual.copy_sms = 0;
  if (random() % 2 == 0) usual.peer_connections = 1;
  return usual;
}

void run_programs(int count, const Scope& scope, const World& world) {
  const test::Setting quiet("PEERLANE_LOG", "off");
  const std::uint64_t first = setting("PEERLANE_TEST_SEED", 0);
  const std::uint64_t end =
      first + setting("PEERLANE_TEST_PROGRAMS", static_cast<std::uint64_t>(count));
  std::map<std::string_view, std::uint64_t> outcomes;
  for (std::uint64_t seed = first; seed < end; ++seed) {
    if (seed == first || seed % programs_per_world == 0) world.open(seed / programs_per_world);
    const Program program = generate(seed, scope);
    const History history = world.play(program, test::test_timeout);
    if (const std::string fault = judge(program, history); !fault.empty()) {
      print_failure("The reference rejects this", fault, program, history);
      print_shortened(program, world);
      FAIL("with PEERLANE_TEST_SEED=", seed, ": ", fault);
    }
    for (std::size_t at = 0; at < program.size(); ++at) {
      const std::optional<pl::Errc>& error = history.steps[at].error;
      if (program[at].is_operation()) ++outcomes[error ? to_string(*error) : "no error"];
    }
  }
  std::printf("%lu programs:", end - first);
  for (const auto& [name, times] : outcomes)
    std::printf(" %s %lu;", std::string(name).c_str(), times);
  std::puts("");
  // Programs that mostly failed would check few bytes.
  if (end - first >= programs_per_world)
    CHECK(outcomes["no error"] > 3 * outcomes["dependency_failed"]);
}

}  // namespace model
