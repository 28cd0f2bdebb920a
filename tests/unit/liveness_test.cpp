#include "transfer/peer/liveness.hpp"

#include "tests/support/checks.hpp"

namespace {

using pl::transfer::Liveness;

/// A control socket and a data socket, with a beat of 2 s and a timeout of 10.
struct Watched {
  void beat(int count, bool control_reads, bool lane_reads, bool lacks_data_sockets = false) {
    for (int i = 0; i < count; ++i) {
      sockets[0].read_progress += control_reads ? 1 : 0;
      sockets[1].read_progress += lane_reads ? 1 : 0;
      liveness.check(sockets, lacks_data_sockets);
    }
  }

  Liveness liveness{2s, 10s};
  std::array<Liveness::Sample, 2> sockets{};
};

TEST_CASE_FIXTURE(Watched,
                  "silence that the peer's machine acknowledges is a pause, however long") {
  beat(5, false, false);
  CHECK_FALSE(liveness.is_silent());
  beat(10'000, false, false);
  CHECK(liveness.is_silent());
  sockets[0].unacknowledged_for = 1h;  // This process was paused too, and has just sent again.
  beat(1, false, false);
  sockets[0].unacknowledged_for = {};
  beat(1, false, false);
  beat(1, true, false);
  CHECK_FALSE(liveness.is_silent());
}

TEST_CASE_FIXTURE(Watched, "silence that it does not acknowledge is a cut") {
  sockets[1].unacknowledged_for = 11s;
  beat(5, false, false);
  CHECK_FAILS(beat(1, false, false), peer_lost, "does not answer");
}

TEST_CASE_FIXTURE(Watched, "a socket that stalls while the peer runs is a cut, unless it is held") {
  sockets[1].is_held = true;
  beat(100, true, false);
  sockets[1].is_held = false;
  beat(5, true, false);
  SUBCASE("a data socket") { CHECK_FAILS(beat(1, true, false), peer_lost, "MTU"); }
  SUBCASE("the control socket") { CHECK_FAILS(beat(6, false, true), peer_lost, "MTU"); }
  SUBCASE("data sockets that never come") {
    CHECK_FAILS(beat(6, true, true, true), peer_lost, "MTU");
  }
}

TEST_CASE_FIXTURE(Watched, "a new caller ends only a connection that is silent, and stays so") {
  liveness.note_caller();
  beat(10, false, false);
  liveness.note_caller();
  beat(1, false, false);
  beat(1, true, true);
  beat(10, false, false);
  liveness.note_caller();
  CHECK_FAILS(beat(2, false, false), peer_lost, "new socket");
}

}  // namespace
