#pragma once

#include <peerlane/detail/fwd.hpp>

#include <memory>
#include <string>

namespace peerlane {

/// What `Device::compile` takes.
struct KernelSource {
  /// CUDA C++20.
  std::string source{};
  /// A `__global__` function of `source`, as C++ names it: `scale`, `ops::scale<float>`.
  std::string entry{};
  /// What compiler messages call the source.
  std::string name = "kernel.cu";
};

/// A counted, thread-safe handle to a compiled kernel. It runs on any device of its runtime.
class Kernel {
 public:
  /// No kernel; `launch` refuses it.
  Kernel() noexcept = default;

 private:
  friend struct detail::Handles;

  std::shared_ptr<detail::Program> program_;
};

}  // namespace peerlane
