// simulated RIG [doctest options]: the conformance suite on simulated GPUs, or with the rig
// `driver` the cases that only a simulated driver can stage. PEERLANE_SIM_SEED picks the streams'
// order.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <thread>

#include "tests/simulated/setup.hpp"
#include "tests/support/listener.hpp"
#include "tests/support/rig.hpp"

namespace {

struct Machine {
  sim::Config config;
  test::Rig rig;
};

const std::map<std::string, Machine> machines = {
    {"peers", {{}, {{"cuda:0", "cuda:1"}, pl::Route::direct}}},
    {"node", {{}, {{"cuda:0", "cuda:1"}, pl::Route::direct, true, true}}},
    {"same", {{}, {{"cuda:0", "cuda:0"}, pl::Route::direct}}},
    {"private", {{}, {{"cuda:0/private", "cuda:0/private"}, pl::Route::staged}}},
    {"one-way", {{.without_peer_access = {{0, 1}}}, {{"cuda:0", "cuda:1"}, pl::Route::staged}}},
    {"eight",
     {{.gpus = 8, .without_peer_access = {{0, 7}, {3, 4}}, .lying = {{2, 5}, {6, 1}}},
      {{"cuda:5", "cuda:2", "cuda:0", "cuda:7", "cuda:3", "cuda:4", "cuda:6", "cuda:1"},
       pl::Route::direct}}},
    {"to-host", {{}, {{"cuda:1", "host"}, pl::Route::staged}}},
    {"from-host", {{}, {{"host", "cuda:1"}, pl::Route::staged}}},
    {"driver", {{}, {{"cuda:0", "cuda:1"}}}}};

sim::Config chosen_config;
int violations = 0;

/// Gives each case a fresh machine, and reports the rules that it broke and what it leaked.
struct Inspector : test::Listener {
  using Listener::Listener;

  void test_case_start(const doctest::TestCaseData& test) override {
    name = test.m_name;
    test::simulate(chosen_config);
  }

  void test_case_end(const doctest::CurrentTestCaseStats& /*stats*/) override {
    // A runtime that a callback destroyed may take a moment more to go.
    for (int i = 0; i < 1000 && sim::live_objects() > 0; ++i) std::this_thread::sleep_for(1ms);
    sim::reset(chosen_config);
    for (const std::string& violation : sim::take_violations()) {
      std::printf("VIOLATION in \"%s\": %s\n", name, violation.c_str());
      ++violations;
    }
  }

  const char* name = "";
};

REGISTER_LISTENER("inspector", 0, Inspector);

}  // namespace

void test::simulate(sim::Config machine) {
  if (const char* seed = std::getenv("PEERLANE_SIM_SEED"))
    machine.seed = std::strtoull(seed, nullptr, 10);
  sim::reset(machine);
}

int main(int argc, char** argv) {
  const auto chosen = machines.find(argc > 1 ? argv[1] : "");
  if (chosen == machines.end()) {
    std::puts("usage: simulated RIG [doctest options], where RIG is one of");
    for (const auto& [name, machine] : machines) std::printf("  %s\n", name.c_str());
    return 2;
  }
  setenv("PEERLANE_NVRTC", "libcuda.so.1", 1);
  chosen_config = chosen->second.config;
  if (const char* queues = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS"))
    chosen_config.connections = std::atoi(queues);

  std::string suite =
      chosen->first == "driver" ? "--test-suite=driver" : "--test-suite-exclude=driver";
  std::vector<char*> arguments(argv, argv + argc);
  arguments.push_back(suite.data());
  const int status = test::run_on(chosen->second.rig, argc + 1, arguments.data());
  return violations > 0 ? 1 : status;
}
