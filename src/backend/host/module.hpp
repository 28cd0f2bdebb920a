#pragma once

#include <optional>

#include "backend/code.hpp"
#include "backend/host/abi.hpp"
#include "base/shared_library.hpp"

namespace peerlane::backend::host {

class HostFunction final : public Function {
 public:
  HostFunction(const Module& parent, const abi::Entry& exported);

  const abi::Entry& entry;
};

/// Loaded host kernels. Each load has its own copy of the source's `__device__` variables.
class HostModule final : public Module {
 public:
  explicit HostModule(const Image& image);

  void call(const std::function<void(void*)>& hook) const override { hook(library_->handle()); }

  /// Throws `unavailable` if there is none.
  [[nodiscard]] const abi::Entry& find(const std::string& symbol) const {
    return *library_->symbol<const abi::Entry*>(symbol.c_str());
  }

 private:
  std::optional<SharedLibrary> library_;
};

}  // namespace peerlane::backend::host
