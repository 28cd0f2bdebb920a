#include "backend/cuda/driver.hpp"

#include <optional>
#include <utility>

#include "base/shared_library.hpp"

namespace peerlane::backend::cuda {
namespace {

constexpr int oldest_driver = 12040;

std::string explain(const Driver& api, CUresult result) {
  const char* name = nullptr;
  const char* text = nullptr;
  api.cuGetErrorName(result, &name);
  api.cuGetErrorString(result, &text);
  if (name == nullptr || text == nullptr) return fmt::format("error {}", static_cast<int>(result));
  return fmt::format("{} ({})", name, text);
}

Driver load() {
  std::optional<SharedLibrary> library;
  if (const Failure failure = attempt([&] { library.emplace("libcuda.so.1"); })) {
    raise(Errc::unavailable,
          "there is no NVIDIA driver ({}); install one, start the container with its GPUs, or use "
          "the device `host`",
          failure->what());
  }
  library->pin();

  Driver api;
  library->symbol<PFN_cuDriverGetVersion_v2020>("cuDriverGetVersion")(&api.version);
  if (api.version < oldest_driver) {
    raise(Errc::unavailable,
          "the NVIDIA driver supports CUDA {}.{}, and 12.4 is needed; update it, or use the device "
          "`host`",
          api.version / 1000, api.version % 1000 / 10);
  }
  api.get_proc_address = library->symbol<PFN_cuGetProcAddress_v12000>("cuGetProcAddress_v2");
#define PEERLANE_RESOLVE(name, version) \
  api.name = reinterpret_cast<PFN_##name##_v##version>(api.find(#name, version));
  PEERLANE_DRIVER_SYMBOLS(PEERLANE_RESOLVE)
#undef PEERLANE_RESOLVE

  if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS) {
    raise(Errc::unavailable,
          "the NVIDIA driver does not start: {}; check nvidia-smi and CUDA_VISIBLE_DEVICES, or use "
          "the device `host`",
          explain(api, result));
  }
  return api;
}

}  // namespace

void* Driver::find(const char* name, int typedef_version) const {
  void* address = nullptr;
  const CUresult result =
      get_proc_address(name, &address, typedef_version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
  if (result != CUDA_SUCCESS || address == nullptr) {
    raise(Errc::unavailable, "the NVIDIA driver lacks {}; update it", name);
  }
  return address;
}

const Driver& driver() {
  static const Driver api = load();
  return api;
}

bool is_sticky(CUresult result) noexcept {
  // By number, since older headers lack some of the names.
  const int code = result;
  return code == 214 || code == 226 || code == 700 || code == 702 || code == 709 || code == 710 ||
         (code >= 714 && code <= 719) || code == 721 || code == 810 || code == 911;
}

Failure failure_of(CUresult result, const char* call) {
  const std::string what = explain(driver(), result);
  if (is_sticky(result)) {
    return make_failure(Errc::device_lost,
                        "the GPU context is lost: {}; look for a faulty kernel with "
                        "compute-sanitizer, and restart the process",
                        what);
  }
  switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY:
      return make_failure(Errc::out_of_memory, "{} failed: {}; free memory on the GPU", call, what);
    case CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES:
      return make_failure(Errc::resource_limit, "{} failed: {}; use smaller blocks", call, what);
    case CUDA_ERROR_INVALID_VALUE:
    case CUDA_ERROR_INVALID_HANDLE:
      return make_failure(Errc::invalid_argument,
                          "{} failed: {}; check the shape, and that wrapped memory and streams "
                          "still exist",
                          call, what);
    default:
      return make_failure(Errc::unavailable, "{} failed: {}; check the GPU with nvidia-smi", call,
                          what);
  }
}

void Scope::enter(CUcontext context) {
  // Allowed under any lock: the last holder of an event destroys it, which waits for nothing.
  check(driver().cuThreadExchangeStreamCaptureMode(&mode_), "cuThreadExchangeStreamCaptureMode");
  relaxed_ = true;
  if (context == nullptr) return;
  if (const CUresult result = driver().cuCtxPushCurrent(context); result != CUDA_SUCCESS) {
    leave();
    check(result, "cuCtxPushCurrent");
  }
  pushed_ = true;
  covered_ = std::exchange(adopted, nullptr);
}

void Scope::leave() noexcept {
  if (pushed_) {
    CUcontext popped = nullptr;
    driver().cuCtxPopCurrent(&popped);
    adopted = covered_;
  }
  driver().cuThreadExchangeStreamCaptureMode(&mode_);
}

void Scope::adopt(CUcontext context) noexcept {
  attempt([&] {  // If it fails, each scope enters for itself.
    Scope scope(context);
    scope.relaxed_ = false;
    adopted = context;
  });
}

void Scope::adopt_during(CUcontext context, const std::function<void()>& work) noexcept {
  std::optional<Scope> scope;
  if (!attempt([&] { scope.emplace(context); })) adopted = context;  // Until the scope is left.
  work();
}

}  // namespace peerlane::backend::cuda
