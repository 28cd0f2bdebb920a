#pragma once

#include <peerlane/detail/fwd.hpp>

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming): CUDA's names
struct CUfunc_st;
struct CUkern_st;
// NOLINTEND(readability-identifier-naming)

namespace peerlane {

/// Calls around the life of a module on each device. They get its `CUmodule` (on `host`, its
/// `dlopen` handle), run with its context current, never on a server thread, and must not use the
/// runtime.
struct ModuleHooks {
  /// Before any launch. What it throws fails the load.
  std::function<void(void* module)> after_load{};
  /// After the last launch, unless the driver has shut down. What it throws is logged.
  std::function<void(void* module)> before_unload{};
};

/// What `Device::compile` takes.
struct KernelSource {
  /// CUDA C++20.
  std::string source{};
  /// A `__global__` function of `source`, as C++ names it (`scale`, `ops::scale<float>`) or
  /// mangled.
  std::string entry{};
  /// What compiler messages call the source.
  std::string name = "kernel.cu";
  /// Macros, by name.
  std::map<std::string, std::string> defines{};
  /// The text of headers that are not files, by the relative name that `#include` gives.
  std::map<std::string, std::string> headers{};
  std::vector<std::string> include_paths{};
  bool fast_math = false;
  /// Line numbers for profilers and debuggers.
  bool line_info = false;
  /// `sm_80`, `sm_90a`, or `compute_90` for PTX. By default the device's own, with its
  /// architecture-specific features. `host` devices ignore it.
  std::string target{};
  ModuleHooks hooks{};
  /// An access out of range through a `Span` or `TensorSpan` is dropped, and fails its launch.
  bool checked = false;
};

/// What `Device::load` takes: a cubin, a fatbin or PTX, in a file or in memory.
struct KernelImage {
  std::string path{};
  /// In place of `path`. It is copied.
  std::span<const std::byte> code{};
  /// The kernel's symbol: mangled, unless it is `extern "C"`.
  std::string entry{};
  ModuleHooks hooks{};
};

/// A counted, thread-safe handle to a compiled kernel. It runs on any device of its runtime.
class Kernel {
 public:
  /// No kernel; `launch` refuses it.
  Kernel() noexcept = default;

 private:
  friend struct detail::Handles;

  std::shared_ptr<detail::Program> program_;
  std::size_t entry_ = 0;
};

}  // namespace peerlane
