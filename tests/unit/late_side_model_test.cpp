// A model of one transfer on `ipc`, searched over every order of its events. It checks the rules of
// docs/protocol.md, and that none is superfluous; `*.beside*` checks that the code keeps them.
#include <doctest/doctest.h>

#include <cstdint>
#include <set>
#include <string>
#include <unordered_set>
#include <vector>

namespace {

enum class Slip : std::uint8_t {
  none,
  no_claim,
  claim_read_before_activity,
  closed_socket_taken_for_death,
  success_without_held,
  release_by_driver_call,
  launch_after_the_call
};

/// Things that have happened. None is ever undone, so a set of them is a state.
enum Fact : std::uint8_t {
  // Each of these is a pair: the sender's, and then the receiver's.
  posted = 0,
  ready = 2,
  stopped = 4,  ///< By a timeout, a cancel, or the loss of the connection.
  settled = 6,
  succeeded = 8,
  released = 10,   ///< The stream that waits for it.
  in_driver = 12,  ///< Behind a collective, until the other side has settled.
  dying = 14,      ///< Its socket is closed, but its GPU still runs.
  gone = 16,
  // Of the transfer.
  pushes = 18,
  granted,
  go,
  marked,
  looked,
  may_copy,
  copied,
  ended,
  reported,
  held,
  saw_activity,
  checked_activity,
  overwritten,
  copied_wrongly,
  copied_late
};
constexpr unsigned sender = 0;
constexpr unsigned receiver = 1;

struct State {
  [[nodiscard]] bool has(Fact fact, unsigned side = 0) const {
    return (facts >> (fact + side) & 1U) != 0;
  }
  [[nodiscard]] State with(Fact fact, unsigned side = 0) const {
    return {facts | std::uint64_t{1} << (fact + side)};
  }
  [[nodiscard]] State with_if(bool holds, Fact fact, unsigned side = 0) const {
    return holds ? with(fact, side) : *this;
  }
  [[nodiscard]] unsigned copier() const { return has(pushes) ? sender : receiver; }
  [[nodiscard]] bool is_active() const { return has(marked) && !has(ended); }

  std::uint64_t facts = 0;
};

struct Event {
  State next;
  /// Bit 0 or 1: that side's host must run. Without `is_sure`, it may never happen.
  unsigned hosts;
  bool is_sure;
};

class Events {
 public:
  Events(State now, Slip slip) : now_(now), slip_(slip) {
    for (const unsigned side : {sender, receiver}) add_applications(side);
    add_kernel();
    add_protocol();
  }

  std::vector<Event> all;

 private:
  void add(bool can, State next, unsigned hosts, bool is_sure = true) {
    const bool is_dead = ((hosts & 1U) != 0 && now_.has(dying, sender)) ||
                         ((hosts & 2U) != 0 && now_.has(dying, receiver));
    if (can && !is_dead && next.facts != now_.facts) all.push_back({next, hosts, is_sure});
  }
  [[nodiscard]] bool has_driver(unsigned side) const {
    return !now_.has(in_driver, side) || now_.has(settled, 1 - side);
  }

  void add_applications(unsigned side) {
    const State& s = now_;
    const unsigned host = 1U << side;
    const bool is_open = s.has(posted, side) && !s.has(settled, side);
    add(!s.has(posted, side),
        s.with(posted, side).with_if(side == sender && s.has(posted, receiver), pushes), host);
    add(s.has(posted, side), s.with(ready, side), 0);
    add(is_open, s.with(in_driver, side), host, false);
    add(is_open, s.with(stopped, side), host, s.has(dying, 1 - side) || s.has(stopped, 1 - side));
    add(!s.has(dying, 1 - side), s.with(dying, side), 0, false);
    add(s.has(dying, side), s.with(gone, side), 0);
    add(s.has(settled, side) && (slip_ != Slip::release_by_driver_call || has_driver(side)),
        s.with(released, side), host);
    add(s.has(released, sender), s.with(overwritten), 0, false);
  }

  void add_kernel() {
    const State& s = now_;
    if (!s.has(go) || s.has(gone, s.copier()) || s.has(ended)) return;
    const bool looks_first = slip_ == Slip::claim_read_before_activity;
    const bool has_claim = slip_ == Slip::no_claim || !s.has(stopped, receiver);
    add(!looks_first || s.has(looked), s.with(marked), 0);
    if (!s.has(looked)) {
      add(looks_first || s.has(marked), s.with(looked).with_if(has_claim, may_copy), 0);
    } else if (s.has(may_copy) && !s.has(copied)) {
      add(s.has(marked),
          s.with(copied)
              .with_if(s.has(overwritten), copied_wrongly)
              .with_if(s.has(settled, receiver), copied_late),
          0);
    } else {
      add(s.has(marked), s.with(ended), 0);
    }
  }

  void add_protocol() {
    const State& s = now_;
    const unsigned copier = s.copier();
    const auto is_open = [&](unsigned side) { return !s.has(stopped, side); };
    const auto succeed = [&](unsigned side) { return s.with(settled, side).with(succeeded, side); };
    add(s.has(ready, sender) && s.has(ready, receiver) && is_open(receiver), s.with(granted), 3);
    add(s.has(granted) && is_open(copier) &&
            (slip_ != Slip::launch_after_the_call || has_driver(copier)),
        s.with(go), 1U << copier);
    add(s.has(ended) && is_open(copier), s.with(reported), 1U << copier);
    add(s.has(reported) && is_open(sender), s.with(held), 1);
    const bool is_whole =
        s.has(pushes) || slip_ == Slip::success_without_held ? s.has(reported) : s.has(held);
    add(is_whole && is_open(receiver), succeed(receiver), 2);
    add(s.has(succeeded, receiver) && is_open(sender), succeed(sender), 1);

    // A side that has stopped waits for a step of its own, and a receiver also for a running push.
    const bool runs = s.has(go) && !s.has(ended);
    add(s.has(stopped, sender) && !(copier == sender && runs), s.with(settled, sender), 1);
    if (is_open(receiver)) return;
    if (!s.has(checked_activity))
      return add(true, s.with(checked_activity).with_if(s.is_active(), saw_activity), 2);
    const Fact death = slip_ == Slip::closed_socket_taken_for_death ? dying : gone;
    add(copier == receiver ? !runs : !s.has(saw_activity) || s.has(ended) || s.has(death, sender),
        s.with(settled, receiver), 2);
  }

  State now_;
  Slip slip_;
};

/// Whether nothing is sure to happen while only those `hosts` run.
bool is_at_rest(const std::vector<Event>& events, unsigned hosts) {
  for (const Event& event : events) {
    if (event.is_sure && (event.hosts & ~hosts) == 0) return false;
  }
  return true;
}

std::set<std::string> faults_of(Slip slip) {
  std::set<std::string> faults;
  std::unordered_set<std::uint64_t> seen{0};
  for (std::vector<State> open{State{}}; !open.empty();) {
    const State s = open.back();
    open.pop_back();
    if (s.has(copied_late)) faults.insert("a late byte");
    if (s.has(succeeded, receiver) && (!s.has(copied) || s.has(copied_wrongly)))
      faults.insert("a wrong byte");
    const Events events(s, slip);
    for (const unsigned side : {sender, receiver}) {
      if (s.has(dying, side) || s.has(released, side)) continue;
      // One that has stopped must be released even if the other stays paused.
      if (is_at_rest(events.all, s.has(stopped, side) ? 1U << side : 3U)) faults.insert("a hang");
    }
    if (slip != Slip::none && !faults.empty()) break;
    for (const Event& event : events.all) {
      if (seen.insert(event.next.facts).second) open.push_back(event.next);
    }
  }
  return faults;
}

}  // namespace

TEST_CASE("no order of posts, stops, pauses and deaths harms a transfer on ipc") {
  CHECK(faults_of(Slip::none).empty());
}

TEST_CASE("the model of ipc finds the fault that each rule prevents") {
  CHECK(faults_of(Slip::no_claim).contains("a late byte"));
  CHECK(faults_of(Slip::claim_read_before_activity).contains("a late byte"));
  CHECK(faults_of(Slip::closed_socket_taken_for_death).contains("a late byte"));
  CHECK(faults_of(Slip::success_without_held).contains("a wrong byte"));
  CHECK(faults_of(Slip::release_by_driver_call).contains("a hang"));
  CHECK(faults_of(Slip::launch_after_the_call).contains("a hang"));
}
