// faults [doctest options]: each call for a socket fails in turn.
#include <algorithm>
#include <cstdio>
#include <set>

#include "tests/faults/failing_sockets.hpp"
#include "tests/faults/workload.hpp"
#include "tests/support/rig.hpp"

namespace {

using namespace test;

void fail_each_socket_call(const std::function<Codes(const Mend&)>& work) {
  const Setting quiet("PEERLANE_LOG", "off");
  work([] {});  // What is made once for the process is not a leak.
  const auto holdings = [] {
    return std::array{count_own("fd"), count_own("task"), count_shared("peerlane")};
  };
  const auto before = holdings();
  std::set<std::string> failed;
  std::uint64_t skip = 0;
  int errors = 0;
  // Reads vary in number, so it ends once several runs in a row were too short for the failure.
  for (int misses = 0; misses < 3; ++skip) {
    CAPTURE(skip);
    fail_socket_call(skip);
    const Codes codes = work([] { mend_sockets(); });
    const std::string call = mend_sockets();
    CAPTURE(call);
    for (const pl::Errc code : codes) {
      CAPTURE(code);
      CHECK((code == pl::Errc::peer_lost || code == pl::Errc::unavailable ||
             code == pl::Errc::out_of_memory || code == pl::Errc::resource_limit ||
             code == pl::Errc::dependency_failed));
    }
    REQUIRE(eventually([&] { return std::ranges::equal(holdings(), before, std::less_equal()); }));
    misses = call.empty() ? misses + 1 : 0;
    failed.insert(call);
    errors += codes.empty() ? 0 : 1;
  }
  std::printf("%lu calls of %zu functions failed in turn\n", skip - 3, failed.size() - 1);
  CHECK(failed.size() > 8);
  CHECK(errors > 3);
}

TEST_CASE(
    "whichever socket call fails, peers on ipc get an error or the right bytes, and recover") {
  fail_each_socket_call([](const Mend& mend) { return work_with_peer({rig().devices}, mend); });
}

TEST_CASE(
    "whichever socket call fails, peers on tcp get an error or the right bytes, and recover") {
  fail_each_socket_call([](const Mend& mend) {
    return work_with_peer({rig().devices, true}, mend);
  });
}

TEST_CASE(
    "whichever socket call fails, a client gets an error or the right bytes, and its node goes "
    "on") {
  fail_each_socket_call([](const Mend& mend) { return work_on_node(rig().devices, mend); });
}

}  // namespace

int main(int argc, char** argv) { return run_on({{"host", "host"}}, argc, argv); }
