// Contexts that an application makes beside the primary one. Each is the thread's current context
// for its life, and throws `peerlane::Error`.
#pragma once

#include "backend/cuda/driver.hpp"

#define PEERLANE_SINCE_12_4(name) \
  reinterpret_cast<PFN_##name##_v12040>(peerlane::backend::cuda::driver().find(#name, 12040))

namespace app {

/// Some of a GPU's multiprocessors, with the memory of its primary context.
class GreenContext {
 public:
  explicit GreenContext(int gpu) {
    const auto check = [](CUresult result) {
      peerlane::backend::cuda::check(result, "making a green context");
    };
    CUdevResource whole{};
    CUdevResource part{};
    unsigned parts = 1;
    CUdevResourceDesc description = nullptr;
    check(PEERLANE_SINCE_12_4(cuDeviceGetDevResource)(gpu, &whole, CU_DEV_RESOURCE_TYPE_SM));
    check(PEERLANE_SINCE_12_4(cuDevSmResourceSplitByCount)(&part, &parts, &whole, nullptr, 0, 8));
    check(PEERLANE_SINCE_12_4(cuDevResourceGenerateDesc)(&description, &part, 1));
    check(PEERLANE_SINCE_12_4(cuGreenCtxCreate)(&green_, description, gpu,
                                                CU_GREEN_CTX_DEFAULT_STREAM));
    check(PEERLANE_SINCE_12_4(cuCtxFromGreenCtx)(&context_, green_));
    PEERLANE_CU(cuCtxPushCurrent, context_);
  }
  GreenContext(const GreenContext&) = delete;
  GreenContext& operator=(const GreenContext&) = delete;
  ~GreenContext() {
    peerlane::backend::cuda::driver().cuCtxPopCurrent(&context_);
    destroy_(green_);
  }

 private:
  PFN_cuGreenCtxDestroy_v12040 destroy_ = PEERLANE_SINCE_12_4(cuGreenCtxDestroy);
  CUgreenCtx green_ = nullptr;
  CUcontext context_ = nullptr;
};

/// With memory of its own.
class CreatedContext {
 public:
  explicit CreatedContext(int gpu) { PEERLANE_CU(cuCtxCreate, &context_, 0, gpu); }
  CreatedContext(const CreatedContext&) = delete;
  CreatedContext& operator=(const CreatedContext&) = delete;
  ~CreatedContext() {
    peerlane::backend::cuda::driver().cuCtxPopCurrent(&context_);
    peerlane::backend::cuda::driver().cuCtxDestroy(context_);
  }

 private:
  CUcontext context_ = nullptr;
};

/// Whether stream 0 of the current context holds work.
inline bool default_stream_is_busy() {
  return peerlane::backend::cuda::driver().cuStreamQuery(nullptr) == CUDA_ERROR_NOT_READY;
}

}  // namespace app

#undef PEERLANE_SINCE_12_4
