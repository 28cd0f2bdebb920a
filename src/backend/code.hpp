// Kernels on their way from source to a context.
#pragma once

#include <peerlane/detail/argument.hpp>
#include <peerlane/kernel.hpp>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace peerlane::backend {

/// A source and the kernels that are wanted of it; `source.entry` is not used.
struct Unit {
  KernelSource source;
  std::vector<std::string> entries;
};

/// Machine code, or PTX, for one architecture.
struct Image {
  struct Entry {
    std::string symbol;
    /// A `detail::Kind` for each parameter, where the compiler has told what the code does not.
    std::optional<std::string> kinds{};
  };

  std::string code;
  std::vector<Entry> entries;
};

struct Parameter {
  std::uint32_t offset = 0;
  std::uint32_t size = 0;
  detail::Kind kind = detail::Kind::other;
};

class Module;

/// One kernel of a module.
class Function {
 public:
  explicit Function(const Module& parent) : module(parent) {}
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  virtual ~Function() = default;

  const Module& module;
  std::vector<Parameter> parameters;
  std::uint32_t max_block_threads = 0;
  std::uint64_t max_dynamic_shared_bytes = 0;
};

/// Code loaded into one context. Destroying it may wait for that context's running kernels.
class Module : public std::enable_shared_from_this<Module> {
 public:
  Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  /// Calls a hook with the native handle, in the module's context. Throws if that is gone.
  virtual void call(const std::function<void(void*)>& hook) const = 0;

  /// In the order of the image's entries.
  std::vector<std::unique_ptr<const Function>> functions;
};

/// A kernel that the application has loaded: one of the two.
struct NativeKernel {
  CUfunc_st* function = nullptr;
  CUkern_st* kernel = nullptr;
};

}  // namespace peerlane::backend
