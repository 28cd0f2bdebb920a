// A model of one captured pair, searched over every order of the loads and stores of its two
// kernels and its two hosts. It checks the rules of replay.cu and `CapturedHalf`, and that none is
// superfluous; capture_test.cpp checks that the code keeps them.
#include <doctest/doctest.h>

#include <array>
#include <bit>
#include <boost/unordered/unordered_flat_set.hpp>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace captured_pair {
namespace {

constexpr unsigned replays = 2;
constexpr unsigned sender = 0;
constexpr unsigned receiver = 1;

enum class Slip : std::uint8_t {
  none,
  signal_cleared_last,
  signal_cleared_before_running,
  no_second_look,
  full_stage_dropped,
  returned_while_running,
  released_before_failed
};

enum Node : unsigned { arrive, pass, read_failed, say_running, clear, copy, signal, finish };
enum Phase : unsigned { idle, arrived, running };
/// Of a host, once its pair is over.
enum Duty : unsigned { looks, closes, looks_again, reopens, watches };

struct Half {
  // Its GPU's.
  unsigned replay : 2 = 0;
  unsigned node : 3 = arrive;
  unsigned skips : 1 = 0;
  // Its words.
  unsigned phase : 2 = idle;
  unsigned has_signal : 1 = 0;
  unsigned is_bound : 1 = 0;
  unsigned is_released : 1 = 0;
  unsigned has_failed : 1 = 0;
  // Its host's.
  unsigned was_bound : 1 = 0;
  unsigned is_over : 1 = 0;
  unsigned duty : 3 = looks;
  unsigned is_failing : 1 = 0;
  unsigned has_returned : 1 = 0;  ///< The stage and the partner's gate, for other pairs to use.
  unsigned is_dead : 1 = 0;
  /// The sender's: which replay's bytes the stage has, from 1. The receiver's: the last that were
  /// signalled while it was bound and not over.
  unsigned bytes : 2 = 0;
  unsigned unused : 10 = 0;
};

using State = std::array<Half, 2>;

class Search {
 public:
  explicit Search(Slip slip) : slip_(slip) {
    State first{};
    first[sender].has_signal = 1;
    for (open_.push_back(first); !open_.empty() && faults.empty();) {
      now_ = open_.back();
      open_.pop_back();
      is_at_rest_ = true;
      for (const unsigned side : {sender, receiver}) {
        if (now_[side].is_dead != 0) continue;
        run_gpu(side);
        run_host(side);
      }
      for (const Half& half : now_) {
        if (is_at_rest_ && half.is_dead == 0 && half.replay < replays) faults.insert("a hang");
      }
    }
  }

  std::set<std::string> faults;

 private:
  /// Without `is_sure`, it may never happen.
  template <class Change>
  void add(unsigned side, bool can, Change change, bool is_sure = true) {
    if (!can) return;
    State next = now_;
    change(next[side], next[1 - side]);
    const auto key = std::bit_cast<std::uint64_t>(next);
    if (key == std::bit_cast<std::uint64_t>(now_)) return;
    is_at_rest_ &= !is_sure;
    if (seen_.insert(key).second) open_.push_back(next);
  }

  [[nodiscard]] unsigned action_at(unsigned node) const {
    if (slip_ == Slip::signal_cleared_before_running && (node == say_running || node == clear))
      return say_running + clear - node;
    if (slip_ == Slip::signal_cleared_last && node >= clear && node <= signal)
      return node == signal ? clear : node + 1;
    return node;
  }

  void run_gpu(unsigned side) {
    const Half& half = now_[side];
    const unsigned action = action_at(half.node);
    const bool is_open = (half.has_signal != 0 && half.is_bound != 0) || half.is_released != 0;
    add(side, half.replay < replays && (action != pass || is_open), [&](Half& own, Half& other) {
      const bool touches = own.skips == 0 && (action == copy || action == signal);
      if (touches && (own.has_returned != 0 || own.was_bound == 0))
        faults.insert("an access to another pair's memory");
      if (action == arrive) own.phase = arrived;
      if (action == read_failed) own.skips = own.has_failed;
      if (action == say_running) own.phase = running;
      if (action == clear) own.has_signal = 0;
      if (touches && action == copy && side == sender) ++own.bytes;
      if (touches && action == copy && side == receiver && other.bytes != own.replay + 1U)
        faults.insert("a wrong byte");
      if (touches && action == signal) {
        other.has_signal = 1;
        if (side == sender && other.was_bound != 0 && other.is_over == 0) other.bytes = own.bytes;
      }
      if (action == finish) own.phase = own.skips = 0, ++own.replay;
      ++own.node;
    });
  }

  void run_host(unsigned side) {
    const Half& half = now_[side];
    const Half& partner = now_[1 - side];
    add(
        side, partner.is_dead == 0, [](Half& own, Half&) { own.is_dead = 1; }, false);
    add(side, half.is_over == 0 && half.is_failing == 0,
        [](Half& own, Half&) { own.was_bound = own.is_bound = 1; });
    // The connection may be lost at any moment.
    add(
        side, true, [](Half& own, Half&) { own.is_over = 1; },
        partner.is_dead != 0 || partner.is_over != 0 || partner.has_failed != 0);
    // So may a timeout come, or the failure of another half of its graph.
    add(
        side, true, [](Half& own, Half&) { own.is_failing = 1; }, false);
    if (half.is_failing != 0) return fail(side);
    if (half.is_over == 0) return;

    const bool has_bytes = side == receiver && half.was_bound != 0 && half.has_signal != 0 &&
                           slip_ != Slip::full_stage_dropped;
    add(side, half.duty == looks && !has_bytes, [](Half& own, Half&) { own.duty = closes; });
    add(side, half.duty == closes, [&](Half& own, Half&) {
      own.is_bound = 0;
      own.duty = slip_ == Slip::no_second_look ? watches : looks_again;
    });
    add(side, half.duty == looks_again,
        [&](Half& own, Half&) { own.duty = has_bytes ? reopens : watches; });
    add(side, half.duty == reopens, [](Half& own, Half&) { own.is_bound = 1, own.duty = looks; });
    if (half.duty != watches) return;
    return_if_quiet(side);
    add(side, half.phase == arrived, [&](Half& own, Half&) {
      if (side == receiver && (own.bytes > own.replay || own.node > pass))
        faults.insert("a failure of a receive that has its bytes");
      own.is_failing = 1;
    });
  }

  void fail(unsigned side) {
    const Half& half = now_[side];
    const bool is_swapped = slip_ == Slip::released_before_failed;
    add(side, !is_swapped || half.is_released != 0, [](Half& own, Half&) { own.has_failed = 1; });
    add(side, is_swapped || half.has_failed != 0, [](Half& own, Half&) { own.is_released = 1; });
    if (half.is_released != 0) return_if_quiet(side);
  }

  void return_if_quiet(unsigned side) {
    add(side, now_[side].phase == idle || slip_ == Slip::returned_while_running,
        [](Half& own, Half&) { own.has_returned = 1; });
  }

  const Slip slip_;
  boost::unordered_flat_set<std::uint64_t> seen_;
  std::vector<State> open_;
  State now_{};
  bool is_at_rest_ = true;
};

TEST_CASE("no order of replays, losses, timeouts and deaths harms a captured pair") {
  CHECK(Search(Slip::none).faults.empty());
}

TEST_CASE("the model of a captured pair finds a fault without each of its rules") {
  for (const Slip slip :
       {Slip::signal_cleared_last, Slip::signal_cleared_before_running, Slip::no_second_look,
        Slip::full_stage_dropped, Slip::returned_while_running, Slip::released_before_failed}) {
    CAPTURE(static_cast<int>(slip));
    CHECK_FALSE(Search(slip).faults.empty());
  }
}

}  // namespace
}  // namespace captured_pair
