#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.hpp"

namespace peerlane::bench {

/// Times, in microseconds.
class Samples {
 public:
  void add(Clock::duration time, std::uint64_t operations = 1) {
    values_.push_back(seconds(time) * 1e6 / static_cast<double>(operations));
  }

  [[nodiscard]] std::size_t count() const { return values_.size(); }
  /// By nearest rank. There is at least one sample.
  [[nodiscard]] double percentile(unsigned percent) const;

 private:
  std::vector<double> values_;
};

template <class Action>
Clock::duration time_of(Action action) {
  const Time start = Clock::now();
  action();
  return Clock::now() - start;
}

/// One row: peerlane and its baseline, measured in turns.
struct Result {
  std::string name;
  std::uint64_t bytes = 0;
  std::string route = "none";
  std::string baseline{};
  Samples own{};
  Samples bare{};
  std::uint64_t wrong_bytes = 0;  ///< Of both, over all runs.
  std::map<std::string, double> figures{};
  std::string mover{};
  std::uint64_t piece_bytes = 0;                              ///< Of a view's rows or blocks.
  std::optional<std::pair<std::size_t, std::size_t>> pair{};  ///< Its own devices, from and to.
};

/// Of the whole process.
double resident_bytes();

/// Calls `round` once to warm up, drops those samples from `results`, and then calls it for `time`,
/// and at least five times.
void repeat(Clock::duration time, std::initializer_list<Result*> results,
            const std::function<void()>& round);

}  // namespace peerlane::bench
