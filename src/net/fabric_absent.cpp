// For a build without UCX's headers.
#include "net/fabric.hpp"

namespace peerlane::net {

bool Fabric::is_built() noexcept { return false; }

void Fabric::load() {
  raise(Errc::unavailable, "peerlane was built without UCX; install libucx-dev, and build again");
}

std::unique_ptr<Fabric> Fabric::start(const Setup& /*setup*/) {
  load();
  return {};
}

}  // namespace peerlane::net
