#include "backend/host/module.hpp"

#include "base/failure.hpp"
#include "base/files.hpp"

namespace peerlane::backend::host {

HostFunction::HostFunction(const Module& parent, const abi::Entry& exported)
    : Function(parent), entry(exported) {
  for (const abi::Parameter& each : std::span(entry.parameters, entry.parameter_count)) {
    parameters.push_back({each.offset, each.size, each.type});
  }
  max_block_threads = abi::max_block_threads;
  max_dynamic_shared_bytes = abi::max_shared_bytes;
}

HostModule::HostModule(const Image& image) {
  // The loader tells libraries apart by name and inode, so each load needs a file of its own.
  const ScratchDirectory scratch;
  const std::string path = scratch.path("kernel.so");
  write_file(path, image.code);
  if (const Failure failure = attempt([&] { library_.emplace(path); })) {
    raise(Errc::unavailable,
          "cannot load a host kernel: {}; TMPDIR must be on a file system that allows programs",
          failure->what());
  }
  for (const Image::Entry& entry : image.entries)
    functions.push_back(std::make_unique<HostFunction>(*this, find(entry.symbol)));
}

}  // namespace peerlane::backend::host
