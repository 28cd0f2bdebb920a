#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "backend/backend.hpp"

namespace peerlane::jit {

/// Keeps the modules of one device. Thread-safe, and outlives them.
///
/// Unloading waits for running kernels and calls the user's hook, and the last user of a module is
/// often a server thread. So a dropped module stays until `unload_dropped`.
class Loader {
 public:
  explicit Loader(backend::Context& context) : context_(context) {}
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;
  ~Loader() { unload_dropped(); }

  [[nodiscard]] backend::Context& context() const noexcept { return context_; }

  /// Runs `after_load`. `owner` lives as long as the module.
  std::shared_ptr<const backend::Module> keep(std::unique_ptr<backend::Module> module,
                                              const ModuleHooks& hooks,
                                              std::shared_ptr<const void> owner);
  void unload_dropped() noexcept;

 private:
  struct Kept {
    std::shared_ptr<const void> owner;
    std::function<void(void*)> before_unload;
    std::unique_ptr<const backend::Module> module;
  };

  backend::Context& context_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Kept>> dropped_;
};

}  // namespace peerlane::jit
