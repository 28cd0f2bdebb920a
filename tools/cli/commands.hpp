// Each command returns the exit status, or throws `Error`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace peerlane::cli {

struct CommonOptions {
  std::vector<std::string> devices;
  bool json = false;
};

struct BenchOptions {
  std::string name;
  std::optional<std::string> sizes;
  std::optional<std::string> plot;
  std::uint64_t copy_sms = ~std::uint64_t{0};
  std::string route;
  double seconds = 0.5;
  unsigned processes = 1;
  std::string listen;
  std::string connect;
  bool wrapped = false;
  bool tls = false;
};

int run_devices(const CommonOptions& common);
int run_bench(const CommonOptions& common, const BenchOptions& options);

}  // namespace peerlane::cli
