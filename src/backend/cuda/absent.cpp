#include "backend/cuda/gpus.hpp"

namespace peerlane::backend::cuda {
namespace {

[[noreturn]] void refuse() {
  raise(Errc::unavailable,
        "this peerlane was built without the CUDA Toolkit; install 12.4 or later and rebuild, or "
        "use the device `host`");
}

}  // namespace

std::vector<DeviceInfo> list_gpus() { refuse(); }

std::string pci_address(const std::string& /*uuid*/) { return {}; }

std::shared_ptr<Context> open_gpu(int /*ordinal*/, const DeviceInfo& /*info*/,
                                  bool /*private_context*/) {
  refuse();
}

}  // namespace peerlane::backend::cuda
