#pragma once

#include <optional>

#include "backend/backend.hpp"
#include "backend/host/abi.hpp"
#include "base/shared_library.hpp"

namespace peerlane::backend::host {

/// A loaded host kernel. Each has its own copy of the source's `__device__` variables.
class Module final : public Function {
 public:
  explicit Module(const Image& image);

  [[nodiscard]] const abi::Entry& entry() const noexcept { return *entry_; }

 private:
  std::optional<SharedLibrary> library_;
  const abi::Entry* entry_ = nullptr;
};

}  // namespace peerlane::backend::host
