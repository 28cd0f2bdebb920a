#include "tools/cli/own_node.hpp"

#include <nlohmann/json.hpp>
#include <thread>

#include "base/clock.hpp"
#include "base/failure.hpp"
#include "tools/cli/output.hpp"

namespace peerlane::cli {

OwnNode::OwnNode(const std::string& device) {
  const Json config = {{"devices", Json::array({device})},
                       {"listen", Json::array({url()})},
                       {"allow_host_kernels", true},
                       {"log_level", "warning"}};
  write_file(folder_.path("node.json"), config.dump());
  process_.emplace(std::vector<std::string>{"serve", "--config", folder_.path("node.json")}, "");
  const Time end = Clock::now() + std::chrono::minutes(1);
  while (const Failure failure = attempt([&] { (void)connect(url()); })) {
    if (Clock::now() > end) raise(failure);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace peerlane::cli
