// Each command returns the exit status, or throws `Error`.
#pragma once

#include <string>
#include <vector>

namespace peerlane::cli {

struct CommonOptions {
  std::vector<std::string> devices;
  bool json = false;
};

struct BenchOptions {
  std::string name;
  std::string sizes;
  std::string route;
  double seconds = 0.5;
};

int run_devices(const CommonOptions& common);
int run_bench(const CommonOptions& common, const BenchOptions& options);

}  // namespace peerlane::cli
