#include "backend/open.hpp"

#include <algorithm>

#include "backend/cuda/gpus.hpp"
#include "backend/device_name.hpp"
#include "backend/host/context.hpp"
#include "base/log.hpp"

namespace peerlane::backend {
namespace {

DeviceInfo find_gpu(const DeviceName& name, int& ordinal) {
  const std::vector<DeviceInfo> gpus = cuda::list_gpus();
  for (ordinal = 0; ordinal < static_cast<int>(gpus.size()); ++ordinal) {
    const DeviceInfo& gpu = gpus[static_cast<std::size_t>(ordinal)];
    if (name.uuid.empty() ? ordinal == name.ordinal : gpu.uuid == name.uuid) return gpu;
  }
  raise(Errc::not_found,
        "there is no such GPU among the {} that this process sees; `peerlane devices` lists them, "
        "and CUDA_VISIBLE_DEVICES may hide some",
        gpus.size());
}

std::shared_ptr<Context> open_gpu(const DeviceName& name,
                                  std::span<const std::shared_ptr<Context>> opened) {
  int ordinal = 0;
  DeviceInfo info = find_gpu(name, ordinal);
  if (name.private_context) {
    info.name += "/private";
  } else {
    for (const auto& context : opened) {
      if (context->info().name == info.name) return context;
    }
  }
  return cuda::open_gpu(ordinal, info, name.private_context);
}

}  // namespace

std::vector<std::shared_ptr<Context>> open(std::span<const std::string> names) {
  std::vector<DeviceName> parsed(names.size());
  std::transform(names.begin(), names.end(), parsed.begin(), parse_device_name);

  std::vector<std::shared_ptr<Context>> contexts;
  std::shared_ptr<host::Processors> processors;
  for (std::size_t i = 0; i < names.size(); ++i) {
    try {
      contexts.push_back(parsed[i].host ? host::open(processors) : open_gpu(parsed[i], contexts));
    } catch (const Error& error) {
      raise(error.code(), "cannot open {}: {}", names[i], error.what());
    }
  }
  for (const auto& one : contexts) {
    for (const auto& other : contexts) {
      if (!one->is_host() && !other->is_host()) one->share_pinned_with(*other);
    }
  }
  return contexts;
}

std::vector<DeviceInfo> list() {
  std::vector<DeviceInfo> devices;
  if (const Failure failure = attempt([&] { devices = cuda::list_gpus(); })) {
    log::info(fmt::format("no GPUs: {}", failure->what()));
  }
  devices.push_back(host::describe());
  return devices;
}

std::string pci_address(const std::string& uuid) {
  std::string address;
  if (!uuid.empty()) attempt([&] { address = cuda::pci_address(uuid); });
  return address;
}

}  // namespace peerlane::backend
