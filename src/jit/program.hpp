#pragma once

#include <peerlane/kernel.hpp>

#include <atomic>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backend/backend.hpp"
#include "jit/loader.hpp"

namespace peerlane::jit {

/// A kernel as one device runs it.
struct Loaded {
  std::string entry;
  std::shared_ptr<const backend::Function> function;
};

/// One kernel for all devices of a runtime: compiled once for each architecture, and loaded once on
/// each device. Thread-safe.
class Program {
 public:
  /// Throws `invalid_argument` for an entry that is not a name, or a source that is not text.
  Program(KernelSource source, std::size_t device_count);

  /// Compiles and loads on first use; later calls take no lock.
  const std::shared_ptr<const Loaded>& on(std::size_t device, Loader& loader);

 private:
  struct Slot {
    std::atomic<bool> ready{false};
    std::shared_ptr<const Loaded> loaded;
  };

  const KernelSource source_;
  std::vector<Slot> slots_;
  std::mutex mutex_;
  std::map<std::string, backend::Image> images_;  ///< By architecture.
};

}  // namespace peerlane::jit
