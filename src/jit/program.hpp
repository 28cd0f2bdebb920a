#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

#include "backend/backend.hpp"
#include "jit/compiler.hpp"
#include "jit/loader.hpp"

namespace peerlane::jit {

/// Lets the source include `<peerlane/arguments.cuh>`.
void add_device_header(KernelSource& source);

/// A kernel as one device runs it.
struct Loaded {
  std::string entry;
  std::shared_ptr<const backend::Function> function;
};

/// Where a program's modules come from.
struct Origin {
  /// Compiled once for each architecture. `includes` are those found now with `system`;
  /// `on_changed` is called if they are others after the first compile.
  static Origin source(backend::Unit unit, Includes includes, std::vector<std::string> system,
                       Compiler& compiler, std::function<void()> on_changed);
  /// Reads the image now. It has a path or code.
  static Origin image(const KernelImage& image, const std::vector<std::string>& entries);
  /// A `CUfunction` runs only in `home`.
  static Origin native(backend::NativeKernel native, const backend::Context& home,
                       std::shared_ptr<const void> owner);

  std::vector<std::string> entries;
  std::function<std::unique_ptr<backend::Module>(backend::Context&)> load;
  ModuleHooks hooks{};
  std::shared_ptr<const void> owner{};
  bool loads_eagerly = false;
};

/// The kernels of one module, for all devices of a runtime: loaded once on each. Thread-safe.
class Program {
 public:
  Program(Origin origin, std::size_t device_count)
      : origin_(std::move(origin)), slots_(device_count) {}

  /// Loads on first use, while other threads that ask wait; later calls take no lock.
  const std::shared_ptr<const Loaded>& on(std::size_t device, Loader& loader,
                                          std::size_t entry = 0);

  /// Whether it must be loaded on every device now, because a later compile could not tell that an
  /// included file has changed.
  [[nodiscard]] bool loads_eagerly() const noexcept { return origin_.loads_eagerly; }

 private:
  struct Slot {
    std::atomic<bool> ready{false};
    std::vector<std::shared_ptr<const Loaded>> kernels;
  };

  const Origin origin_;
  std::vector<Slot> slots_;
  std::mutex mutex_;
};

/// Lets all who compile the same thing while it lives share one program. Thread-safe.
class Programs {
 public:
  Programs(Compiler& compiler, std::size_t device_count)
      : compiler_(compiler), device_count_(device_count) {}

  /// One with hooks is never shared, since they belong to its caller; nor is one among a node's
  /// clients, since it has `__device__` variables.
  std::shared_ptr<Program> find_or_add(backend::Unit unit, backend::Context& context);

 private:
  /// The client, the folders that it may read, and the cache's key.
  using Key = std::tuple<std::uint64_t, std::optional<std::vector<std::string>>, std::string>;

  Compiler& compiler_;
  std::size_t device_count_;
  std::mutex mutex_;
  std::map<Key, std::weak_ptr<Program>> live_;
  std::size_t sweep_at_ = 0;
};

}  // namespace peerlane::jit
