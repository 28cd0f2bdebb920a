#include "tests/support/runner.hpp"

#include <doctest/doctest.h>
#include <fnmatch.h>

#include <algorithm>
#include <cstdio>
#include <sstream>
#include <string>
#include <vector>

#include "tests/support/listener.hpp"

namespace test {
namespace {

struct Outcome {
  const doctest::TestCaseData* test = nullptr;
  bool was_skipped = false;
  bool was_missing = false;
  bool has_failed = false;
};

std::vector<Outcome> outcomes;
bool has_run = false;  ///< As opposed to listing.

struct Recorder : Listener {
  using Listener::Listener;

  void test_run_start() override { has_run = true; }
  void test_case_start(const doctest::TestCaseData& test) override { outcomes.push_back({&test}); }
  void test_case_end(const doctest::CurrentTestCaseStats& stats) override {
    outcomes.back().has_failed = !stats.testCaseSuccess;
  }
};

REGISTER_LISTENER("recorder", 0, Recorder);

/// What a filter of that name compares, or null.
const char* field_of(std::string_view option, const doctest::TestCaseData& test) {
  if (option == "test-case" || option == "tc") return test.m_name;
  if (option == "test-suite" || option == "ts") return test.m_test_suite;
  return option == "source-file" || option == "sf" ? test.m_file.c_str() : nullptr;
}

/// Says each pattern of the argument, if that is a filter, that no case has run for.
bool selects_something(std::string_view argument) {
  const std::size_t begin = argument.find_first_not_of('-');
  const std::size_t equals = argument.find('=');
  if (begin == 0 || equals == std::string_view::npos) return true;
  const std::string_view option = argument.substr(begin, equals - begin);
  if (field_of(option, *outcomes.front().test) == nullptr) return true;
  bool all_do = true;
  std::istringstream patterns{std::string(argument.substr(equals + 1))};
  for (std::string pattern; std::getline(patterns, pattern, ',');) {
    if (std::ranges::any_of(outcomes, [&](const Outcome& each) {
          return fnmatch(pattern.c_str(), field_of(option, *each.test), FNM_CASEFOLD) == 0;
        }))
      continue;
    std::printf("FAILED: '%s' selects no test case\n", pattern.c_str());
    all_do = false;
  }
  return all_do;
}

}  // namespace

int run_cases(int argc, char** argv) {
  outcomes.clear();
  has_run = false;
  doctest::Context context;
  context.setOption("minimal", true);  // Its own summary counts a skip as a pass.
  context.applyCommandLine(argc, argv);
  const int status = context.run();
  if (!has_run) return status;
  if (outcomes.empty()) {
    std::puts("FAILED: the filters select no test case");
    return 1;
  }
  const auto failed = std::ranges::count_if(outcomes, &Outcome::has_failed);
  const auto skipped = std::ranges::count_if(
      outcomes, [](const Outcome& each) { return each.was_skipped && !each.has_failed; });
  const auto passed = std::ssize(outcomes) - failed - skipped;
  std::printf("%ld cases passed, %ld skipped, %ld failed\n", passed, skipped, failed);
  if (!std::all_of(argv + 1, argv + argc, selects_something) || status != 0) return 1;
  return passed == 0 || std::ranges::any_of(outcomes, &Outcome::was_missing) ? skipped_status : 0;
}

void skip(const char* reason) {
  outcomes.back().was_skipped = true;
  std::printf("skipped \"%s\": %s\n", outcomes.back().test->m_name, reason);
}

void missing(const char* reason) {
  outcomes.back().was_missing = true;
  skip(reason);
}

}  // namespace test
