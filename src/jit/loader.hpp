#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "backend/backend.hpp"

namespace peerlane::jit {

/// Loads kernels into one context. Thread-safe, and outlives what it has loaded.
///
/// Unloading waits for running kernels, and the last user of a kernel is often a server thread. So
/// a dropped kernel stays until the next load, which has to wait anyway.
class Loader {
 public:
  explicit Loader(backend::Context& context) : context_(context) {}

  [[nodiscard]] backend::Context& context() const noexcept { return context_; }

  std::shared_ptr<const backend::Function> load(const backend::Image& image);
  void unload_dropped();

 private:
  backend::Context& context_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<const backend::Function>> dropped_;
};

}  // namespace peerlane::jit
