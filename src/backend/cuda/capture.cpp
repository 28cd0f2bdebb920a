#include "backend/cuda/capture.hpp"

#include "backend/cuda/context.hpp"

namespace peerlane::backend::cuda {

CudaCapture::CudaCapture(peerlane::Stream given, CUcontext own, CUdevice gpu, EventPool& events)
    : callers_(given, own, gpu, true), stream_(callers_, events) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUgraph graph = nullptr;
  PEERLANE_CU(cuStreamGetCaptureInfo, callers_.handle(), &status, &id_, &graph, nullptr, nullptr);
  if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) graph_ = graph;
}

bool CudaCapture::is_of(const Context& context) const noexcept {
  return !context.is_host() &&
         static_cast<const CudaContext&>(context).handle() == callers_.context();
}

// Copies and executables of a graph take their own references to its user objects.
void CudaCapture::at_end(std::function<void()> on_end) {
  using Callback = std::function<void()>;
  auto owned = std::make_unique<Callback>(std::move(on_end));
  CUuserObject object = nullptr;
  PEERLANE_CU(
      cuUserObjectCreate, &object, owned.get(),
      [](void* callback) { (*std::unique_ptr<Callback>(static_cast<Callback*>(callback)))(); }, 1,
      CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  std::ignore = owned.release();
  const CUresult result =
      driver().cuGraphRetainUserObject(graph_, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
  if (result != CUDA_SUCCESS) driver().cuUserObjectRelease(object, 1);
  check(result, "cuGraphRetainUserObject");
}

}  // namespace peerlane::backend::cuda
