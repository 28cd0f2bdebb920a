// Each command returns the exit status, or throws `Error`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tools/cli/login.hpp"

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
  std::optional<std::uint64_t> burst;
  unsigned processes = 1;
  std::string listen;
  std::string connect;
  bool wrapped = false;
  bool tls = false;
};

struct ServeOptions {
  std::string config;
  bool check = false;
};

struct StatusOptions {
  std::vector<std::string> urls;
  LoginOptions login;
};

struct TraceOptions {
  std::vector<std::string> files;
  std::optional<std::string> output;
};

/// With neither address, it tests this machine.
struct SelftestOptions {
  std::string url;
  std::string listen;
  std::optional<unsigned> wait_seconds;
  LoginOptions login;
};

int run_serve(const CommonOptions& common, const ServeOptions& options);
int run_status(const CommonOptions& common, const StatusOptions& options);
int run_trace(const CommonOptions& common, const TraceOptions& options);
int run_devices(const CommonOptions& common);
int run_selftest(const CommonOptions& common, const SelftestOptions& options);
int run_bench(const CommonOptions& common, const BenchOptions& options);

}  // namespace peerlane::cli
