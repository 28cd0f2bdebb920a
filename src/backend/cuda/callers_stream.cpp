#include "backend/cuda/callers_stream.hpp"

#include "base/binding.hpp"
#include "base/extent.hpp"

namespace peerlane::backend::cuda {
namespace {

bool current_context_is_of(CUdevice gpu) {
  CUdevice current = 0;
  const CUresult result = driver().cuCtxGetDevice(&current);
  if (is_sticky(result)) return false;  // No work runs in a context that is lost or destroyed.
  check(result, "cuCtxGetDevice");
  return current == gpu;
}

}  // namespace

// It is on the path of every call with a stream, so it pushes no context that is current already.
CallersStream::CallersStream(peerlane::Stream given, CUcontext own, CUdevice gpu, bool may_capture)
    : handle_(static_cast<CUstream>(given.handle())) {
  CUcontext current = nullptr;
  PEERLANE_CU(cuCtxGetCurrent, &current);
  CUcontext resolver = current != nullptr ? current : own;
  if (const Address number = address_of(handle_);
      number == detail::own_default_stream || number == detail::own_per_thread_stream) {
    handle_ = number == detail::own_default_stream ? nullptr : CU_STREAM_PER_THREAD;
    // A framework launches in whichever context of the GPU is current, and a green one has default
    // streams of its own.
    if (resolver != own && !current_context_is_of(gpu)) resolver = own;
  }
  resolving_.emplace(resolver != current ? resolver : nullptr);

  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = driver().cuStreamIsCapturing(handle_, &status);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || status != CU_STREAM_CAPTURE_STATUS_NONE) {
    if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED)
      raise(Errc::invalid_argument,
            "the stream's graph capture has been invalidated by an earlier call; end it");
    if (!may_capture || result != CUDA_SUCCESS)
      raise(Errc::invalid_argument,
            "the stream is part of a graph capture, and a replay would not repeat this operation; "
            "call it outside the capture");
  }
  check(result, "cuStreamIsCapturing");
  PEERLANE_CU(cuStreamGetCtx, handle_, &context_);
  if (context_ != resolver) inner_.emplace(context_);
}

}  // namespace peerlane::backend::cuda
