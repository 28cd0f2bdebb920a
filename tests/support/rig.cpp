#include "tests/support/rig.hpp"

#include <cstdio>
#include <cstdlib>
#include <filesystem>

namespace test {
namespace {

const Rig* current = nullptr;

}  // namespace

const Rig& rig() { return *current; }

int run_on(const Rig& rig, int argc, char** argv) {
  std::string names;
  for (const std::string& name : rig.devices) names += (names.empty() ? "" : ",") + name;
  std::printf("== on %s%s\n", names.c_str(), rig.through_node ? ", through a node" : "");
  std::fflush(stdout);
  current = &rig;
  return run_cases(argc, argv);
}

int without_gpu() {
  const bool required = std::getenv("PEERLANE_REQUIRE_GPU") != nullptr;
  std::puts(required ? "FAILED: a GPU was asked for, and there is none"
                     : "SKIPPED: there is no GPU");
  return required ? 1 : skipped_status;
}

int shared_gpu(const pl::Device& device) {
  const std::string name = device.info().name;
  return name == "host" || name.ends_with("/private") ? -1 : std::stoi(name.substr(5));
}

LocalNode::LocalNode(pl::node::Config config) {
  config.listen.insert(config.listen.begin(), url());
  if (config.runtime.name.empty()) config.runtime.name = "node";
  node_ = pl::node::Node::start(std::move(config));
}

Pair::Pair(const pl::Limits& limits)
    : node(!rig().through_node ? nullptr
                               : std::make_shared<LocalNode>(pl::node::Config{
                                     .runtime = {.devices = rig().devices, .limits = limits},
                                     .allow_host_kernels = true,
                                     .include_paths = {std::filesystem::temp_directory_path()}})),
      rt(node ? node->connect() : pl::Runtime({.devices = rig().devices, .limits = limits})) {}

bool lacks(const char* call) {
  if (rig().through_node) skip(fmt::format("a node has no {}", call).c_str());
  return rig().through_node;
}

std::vector<pl::TransferOptions> Pair::routes() const {
  std::vector<pl::TransferOptions> options = {{.route = pl::Route::staged}};
  if (rt.route(a, b).route == pl::Route::direct) options.push_back({.route = pl::Route::direct});
  return options;
}

}  // namespace test
