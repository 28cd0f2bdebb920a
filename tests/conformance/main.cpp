// conformance [node:]host|gpu|DEVICE,DEVICE [doctest options]
#include <cstdio>

#include "tests/support/rig.hpp"

namespace {

std::vector<test::Rig> gpu_rigs() {
  std::vector<pl::DeviceInfo> gpus = pl::devices();
  gpus.pop_back();
  if (gpus.empty()) return {};
  std::vector<test::Rig> rigs = {{{"cuda:0", "cuda:0"}, pl::Route::direct},
                                 {{"cuda:0/private", "cuda:0/private"}, pl::Route::staged},
                                 {{"cuda:0", "host"}, pl::Route::staged},
                                 {{"host", "cuda:0"}, pl::Route::staged}};
  for (const pl::DeviceInfo& from : gpus) {
    for (const pl::DeviceInfo& to : gpus) {
      if (from.name != to.name) rigs.push_back({{from.name, to.name}});
    }
  }
  for (test::Rig& rig : rigs) rig.survives_faults = false;
  return rigs;
}

}  // namespace

int main(int argc, char** argv) {
  std::string_view where = argc > 1 ? argv[1] : "";
  const bool through_node = where.starts_with("node:");
  if (through_node) where.remove_prefix(5);
  if (where == "host")
    return test::run_on({{"host", "host"}, pl::Route::direct, true, through_node}, argc, argv);
  std::vector<test::Rig> rigs = gpu_rigs();
  if (rigs.empty()) return test::without_gpu();
  std::erase_if(rigs, [&](const test::Rig& rig) {
    return where != "gpu" && where != rig.devices[0] + "," + rig.devices[1];
  });
  if (rigs.empty()) {
    std::puts("usage: conformance [node:]host|gpu|DEVICE,DEVICE [doctest options]");
    return 2;
  }
  // A handle keeps its context, which saves making that anew for each case.
  const pl::Device keeper = pl::Runtime({.devices = {"cuda:0"}}).device(0);
  // A case may suit only some of the rigs.
  int status = test::skipped_status;
  for (test::Rig& rig : rigs) {
    rig.through_node = through_node;
    const int next = test::run_on(rig, argc, argv);
    if (next != test::skipped_status && status != 1) status = next;
  }
  return status;
}
