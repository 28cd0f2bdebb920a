// Many random programs, each run and judged.
#pragma once

#include <peerlane/limits.hpp>

#include <chrono>
#include <cstdint>
#include <functional>

#include "tests/model/program.hpp"

namespace model {

/// The runtimes that programs run on.
struct World {
  /// Ends those that are open, and opens the ones for that number.
  std::function<void(std::uint64_t number)> open;
  std::function<History(const Program&, std::chrono::seconds test_timeout)> play;
};

/// Some of them so low that small programs take the slow ways.
peerlane::Limits limits_for(std::uint64_t world, peerlane::Limits usual = {});

/// Runs `count` programs, or PEERLANE_TEST_PROGRAMS, from the seed PEERLANE_TEST_SEED on. The first
/// that the reference rejects fails the test, and is printed, whole and then shortened.
void run_programs(int count, const Scope& scope, const World& world);

}  // namespace model
