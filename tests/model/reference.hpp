// The promises of docs/concepts.md, for one call after another. It uses nothing of the library but
// the names of its errors and routes.
#pragma once

#include <array>
#include <string>

#include "tests/model/program.hpp"

namespace model {

/// What is certain of a program before it runs.
struct Outlook {
  static constexpr std::size_t never = max_steps;

  /// By position: the last step that must have been called for this one to settle.
  std::array<std::size_t, max_steps> needs{};
  /// Halves that may wait until they are cancelled. All else settles once they have been.
  Steps stuck;
};

Outlook foresee(const Program& program);

/// Empty if the promises allow this history; else the first thing that they do not.
///
/// Timeouts, cancels and closing race with the work, so it does not predict outcomes. It demands
/// that each failure has a cause, that each certain cause has its failure, and that every byte
/// follows from the outcomes.
std::string judge(const Program& program, const History& history);

}  // namespace model
