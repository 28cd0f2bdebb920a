// Runs programs on the library.
#pragma once

#include <peerlane/peerlane.hpp>

#include <chrono>
#include <string>

#include "tests/model/program.hpp"

namespace model {

/// One runtime's part in programs.
class Player {
 public:
  /// It plays runtime `number`, to which the other one is `peer`.
  explicit Player(peerlane::Runtime runtime, std::size_t number = 0, std::string peer = {});

  /// Makes its calls, sees that all has settled that can, cancels the rest, and drops everything.
  /// What takes longer than `test_timeout` has hung.
  History play(const Program& program, std::chrono::seconds test_timeout);

 private:
  class Performance;

  peerlane::Runtime runtime_;
  const std::size_t number_;
  const std::string peer_;
  const peerlane::Kernel add_;
  const peerlane::Kernel assign_;
  /// Each program has ids of its own, since a peer may still be ending the last one.
  std::uint64_t first_id_ = 0;
};

}  // namespace model
