#pragma once

#include <boost/intrusive/list.hpp>
#include <boost/unordered/unordered_flat_map.hpp>
#include <boost/unordered/unordered_flat_set.hpp>
#include <cstdint>
#include <functional>
#include <memory>

#include "base/failure.hpp"
#include "transfer/half.hpp"

namespace peerlane::transfer {

/// For a send of an id that `device` has an unpaired send of.
[[noreturn]] void raise_ambiguous(std::size_t device);
/// For a new id, from an account that has `limit` records of failed turns.
[[noreturn]] void raise_out_of_turns(std::uint64_t limit);

/// Pairs the n-th send of an id with its n-th receive. Pure: no thread, clock, lock or device.
///
/// An id has a line only while one side is ahead. A half that fails in line leaves its turn there,
/// so that later pairs do not slip by one. Its record counts against that half's account.
class Matcher {
 public:
  /// Both null if the half now waits in line.
  struct Match {
    Half* partner = nullptr;
    Failure failed_turn;  ///< What the partner failed with, before this half came.
  };

  using Ids = boost::unordered_flat_set<std::uint64_t>;

  /// `own` is for halves that name no account.
  explicit Matcher(std::uint64_t record_limit,
                   std::shared_ptr<Account> own = std::make_shared<Account>())
      : record_limit_(record_limit), own_(std::move(own)) {}
  Matcher(const Matcher&) = delete;
  Matcher& operator=(const Matcher&) = delete;
  ~Matcher();

  /// Whether `offer` would find a turn of the other side.
  [[nodiscard]] bool is_awaited(const Half& half) const;
  [[nodiscard]] bool has_line(std::uint64_t id) const { return lines_.contains(id); }
  /// Of any of them. It looks through the fewer: those, or its lines.
  [[nodiscard]] bool has_any_line(const Ids& ids) const;

  /// Takes the half's turn. Throws, and takes none, for an ambiguous send or past the limit.
  Match offer(Half& half);
  /// The same, whatever the limit and the device.
  Match take_turn(Half& half);

  /// Replaces a waiting half with a failed turn.
  void withdraw(Half& half, const Failure& failure);
  /// Takes a waiting half out of line, as if it had never come.
  void leave(Half& half);
  /// Makes a waiting half the next of its line.
  void move_to_front(Half& half);

  void forget(std::uint64_t id);
  void forget_all();

  /// Empties it, each line in its order, and the waiting halves in about that of their calls. A
  /// failed turn is passed as a half that lasts for that call, with its failure.
  void drain(const std::function<void(Half&, const Failure&)>& take);

  [[nodiscard]] std::uint64_t failed_turns(Side side) const noexcept {
    return side == Side::send ? failed_sends_ : failed_receives_;
  }
  [[nodiscard]] std::uint64_t failed_turns(Side side, std::uint64_t id) const;

 private:
  /// Failed turns in a row.
  struct Run : Turn {
    std::uint64_t count = 0;
    Failure first;
    std::shared_ptr<Account> account;
  };
  using Turns = boost::intrusive::list<Turn>;
  struct Line {
    Side side = Side::send;
    Turns turns;
    std::uint64_t waiting = 0;
    std::uint64_t failed = 0;
    std::size_t device = 0;  ///< Of the latest half to wait.
  };

  [[nodiscard]] Account& account_of(const Half& half) const noexcept {
    return half.account != nullptr ? *half.account : *own_;
  }
  /// Takes the first turn out of a line that is not empty.
  Match pop(Line& line);
  /// Returns whether that has left the line empty.
  bool drop_failed(Line& line);
  void count_failed(Line& line, std::int64_t change) noexcept;
  static void erase_run(Line& line, Run& run);

  const std::uint64_t record_limit_;
  const std::shared_ptr<Account> own_;
  boost::unordered_flat_map<std::uint64_t, Line> lines_;
  std::uint64_t failed_sends_ = 0;
  std::uint64_t failed_receives_ = 0;
};

}  // namespace peerlane::transfer
