#pragma once

#include <boost/intrusive/list.hpp>
#include <boost/unordered/unordered_flat_map.hpp>
#include <cstdint>

#include "base/failure.hpp"
#include "transfer/half.hpp"

namespace peerlane::transfer {

/// For a send of an id that `device` has an unpaired send of.
[[noreturn]] void raise_ambiguous(std::size_t device);

/// Pairs the n-th send of an id with its n-th receive. Pure: no thread, clock, lock or device.
///
/// An id has a line only while one side is ahead. A half that fails in line leaves its turn there,
/// so that later pairs do not slip by one.
class Matcher {
 public:
  /// Both null if the half now waits in line.
  struct Match {
    Half* partner = nullptr;
    Failure failed_turn;  ///< What the partner failed with, before this half came.
  };

  explicit Matcher(std::uint64_t record_limit) : record_limit_(record_limit) {}
  Matcher(const Matcher&) = delete;
  Matcher& operator=(const Matcher&) = delete;
  ~Matcher();

  /// Whether `offer` would find a turn of the other side.
  [[nodiscard]] bool is_awaited(const Half& half) const;

  /// Takes the half's turn. Throws, and takes none, for an ambiguous send or past the limit.
  Match offer(Half& half);
  /// The same, whatever the limit.
  Match take_turn(Half& half);

  /// Replaces a waiting half with a failed turn.
  void withdraw(Half& half, const Failure& failure);

  void forget(std::uint64_t id);

  [[nodiscard]] std::uint64_t records() const noexcept { return records_; }
  [[nodiscard]] std::uint64_t failed_turns() const noexcept { return failed_turns_; }

 private:
  struct Run : Turn {
    std::uint64_t count = 0;
    Failure first;
  };
  using Turns = boost::intrusive::list<Turn>;
  struct Line {
    Side side = Side::send;
    Turns turns;
    std::uint64_t waiting = 0;
    std::size_t device = 0;  ///< Of the latest half to wait.
  };

  void erase_run(Line& line, Run& run);

  const std::uint64_t record_limit_;
  boost::unordered_flat_map<std::uint64_t, Line> lines_;
  std::uint64_t records_ = 0;
  std::uint64_t failed_turns_ = 0;
};

}  // namespace peerlane::transfer
