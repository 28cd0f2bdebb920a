// rdma [doctest options]: the route ucx, with a tap on UCX, on host devices and simulated GPUs.
// It needs an RDMA adapter, or else TAP_TLS: the transports that UCX gets in place of RDMA's.
#include <cstdio>

#include "tests/rdma/support.hpp"
#include "tests/support/sim/sim.hpp"

int main(int argc, char** argv) {
  setenv("PEERLANE_UCX", PEERLANE_TEST_TAP, 1);
  setenv("PEERLANE_RDMA", "1", 1);
  setenv("PEERLANE_TEST_ROUTE", "ucx", 1);
  setenv("PEERLANE_NVRTC", "libcuda.so.1", 1);
  sim::reset({});
  const int status = test::run_on({{"host", "host"}}, argc, argv);
  const std::vector<std::string> violations = sim::take_violations();
  for (const std::string& violation : violations) std::printf("VIOLATION: %s\n", violation.c_str());
  return violations.empty() ? status : 1;
}
