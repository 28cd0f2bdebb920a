#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <functional>
#include <optional>

#include "backend/cuda/symbols.hpp"
#include "base/failure.hpp"
#include "base/ownership.hpp"

namespace peerlane::backend::cuda {

/// The driver's entry points. The driver itself is one for each process, and so is this table.
struct Driver {
#define PEERLANE_DECLARE(name, version) PFN_##name##_v##version name = nullptr;
  PEERLANE_DRIVER_SYMBOLS(PEERLANE_DECLARE)
#undef PEERLANE_DECLARE

  int version = 0;  ///< 12040 for 12.4.

  /// For entry points outside the list. Throws `unavailable`.
  [[nodiscard]] void* find(const char* name, int typedef_version) const;

  PFN_cuGetProcAddress_v12000 get_proc_address = nullptr;
};

/// Loads and initialises the driver on first use. Throws `unavailable`.
const Driver& driver();

/// Whether `result` says that the context can never be used again.
bool is_sticky(CUresult result) noexcept;

Failure failure_of(CUresult result, const char* call);

inline void check(CUresult result, const char* call) {
  if (result != CUDA_SUCCESS) raise(failure_of(result, call));
}

/// Makes a context current on this thread, and exempts the thread from other threads' graph
/// captures, for the life of the object.
class Scope {
 public:
  /// With a null `context` it only exempts.
  explicit Scope(CUcontext context) {
    if (adopted == nullptr || (context != adopted && context != nullptr)) enter(context);
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() {
    if (relaxed_) leave();
  }

  /// Enters for the rest of the thread's life, so that later scopes of `context` cost nothing.
  static void adopt(CUcontext context) noexcept;
  /// The same for the length of `work`.
  static void adopt_during(CUcontext context, const std::function<void()>& work) noexcept;

 private:
  void enter(CUcontext context);
  void leave() noexcept;

  /// Set only while no other context is on top of it.
  static constinit inline thread_local CUcontext adopted = nullptr;

  CUcontext covered_ = nullptr;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool relaxed_ = false;
  bool pushed_ = false;
};

/// For clean-up, which must be tried even if the context cannot be entered.
template <class Action>
void in_scope_if_possible(CUcontext context, Action action) noexcept {
  std::optional<Scope> scope;
  attempt([&] { scope.emplace(context); });
  action();
}

}  // namespace peerlane::backend::cuda

/// Calls a driver function, and throws its failure. No `HotLock` may be held.
#define PEERLANE_CU(name, ...)                 \
  (assert(::peerlane::HotLocks::holds_none()), \
   ::peerlane::backend::cuda::check(::peerlane::backend::cuda::driver().name(__VA_ARGS__), #name))

namespace peerlane::backend::cuda {

inline bool has_attribute(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  PEERLANE_CU(cuDeviceGetAttribute, &value, attribute, device);
  return value != 0;
}

}  // namespace peerlane::backend::cuda
