// For a build without UCX's headers.
#include "net/fabric.hpp"

namespace peerlane::net {

bool Fabric::is_built() noexcept { return false; }

// NOLINTNEXTLINE(performance-unnecessary-value-param): the real one keeps it
std::unique_ptr<Fabric> Fabric::start(std::function<void()> /*prepare*/) {
  raise(Errc::unavailable, "peerlane was built without UCX; install libucx-dev, and build again");
}

}  // namespace peerlane::net
