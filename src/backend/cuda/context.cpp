#include "backend/cuda/context.hpp"

#include <algorithm>
#include <utility>

#include "backend/cuda/gpus.hpp"
#include "backend/cuda/module.hpp"
#include "backend/cuda/nvrtc.hpp"
#include "backend/cuda/pointer.hpp"
#include "backend/cuda/stream.hpp"
#include "backend/cuda/tensor_map.hpp"
#include "backend/cuda/vmm.hpp"
#include "base/binding.hpp"
#include "base/clock.hpp"

namespace peerlane::backend::cuda {
namespace {

bool is_own_default(peerlane::Stream stream) {
  return address_of(stream.handle()) == detail::own_default_stream;
}

CUstream native_stream(peerlane::Stream stream) {
  return is_own_default(stream) ? nullptr : static_cast<CUstream>(stream.handle());
}

}  // namespace

CudaContext::Hold::Hold(int ordinal, bool private_context) : owned(private_context) {
  const Scope scope(nullptr);
  PEERLANE_CU(cuDeviceGet, &device, ordinal);
  if (owned) {
    PEERLANE_CU(cuCtxCreate, &context, 0, device);
    CUcontext popped = nullptr;  // Creating it made it current.
    driver().cuCtxPopCurrent(&popped);
  } else {
    PEERLANE_CU(cuDevicePrimaryCtxRetain, &context, device);
  }
}

CudaContext::Hold::~Hold() {
  in_scope_if_possible(nullptr, [&] {
    owned ? driver().cuCtxDestroy(context) : driver().cuDevicePrimaryCtxRelease(device);
  });
}

CudaContext::CudaContext(int ordinal, DeviceInfo info, bool private_context)
    : ordinal_(ordinal),
      info_(std::move(info)),
      hold_(ordinal, private_context),
      idle_stream_(create_stream(handle())) {}

std::unique_ptr<Stream> CudaContext::make_stream(std::function<void()> /*on_fence*/) {
  return std::make_unique<CudaStream>(handle(), events_);
}

Address CudaContext::allocate(Space space, std::uint64_t bytes) {
  const Scope scope(handle());
  CUdeviceptr device = 0;
  void* pinned = nullptr;
  const CUresult result = space == Space::device
                              ? driver().cuMemAlloc(&device, bytes)
                              : driver().cuMemHostAlloc(&pinned, bytes, CU_MEMHOSTALLOC_PORTABLE);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return 0;
  cuda::check(result, space == Space::device ? "cuMemAlloc" : "cuMemHostAlloc");
  return space == Space::device ? device : address_of(pinned);
}

void CudaContext::free(Space space, Extent extent) noexcept {
  in_scope_if_possible(handle(), [&] {
    space == Space::device ? driver().cuMemFree(extent.begin)
                           : driver().cuMemFreeHost(pointer_to(extent.begin));
  });
}

Reach CudaContext::inspect(Extent extent) {
  return segments.name_of(extent).id != 0 ? Reach::peers
                                          : inspect_pointer(handle(), ordinal_, extent);
}

std::shared_ptr<Segment> CudaContext::make_segment(std::uint64_t bytes) {
  return cuda::make_segment(handle(), accessors_, bytes);
}

std::unique_ptr<Mapping> CudaContext::map(const Export& memory) {
  return map_segment(handle(), hold_.device, memory);
}

bool CudaContext::may_reach(const std::string& uuid) {
  const Scope scope(nullptr);
  for (int ordinal = 0; const DeviceInfo& gpu : list_gpus()) {
    CUdevice other = 0;
    PEERLANE_CU(cuDeviceGet, &other, ordinal++);
    if (gpu.uuid == uuid) return can_access(other);
  }
  return true;
}

bool CudaContext::can_access(CUdevice other) const {
  int possible = 0;
  PEERLANE_CU(cuDeviceCanAccessPeer, &possible, hold_.device, other);
  return possible != 0;
}

// Access is never disabled again: the driver keeps no count, and the application may rely on it.
const char* CudaContext::enable_peer(Context& peer) {
  auto& other = static_cast<CudaContext&>(peer);
  if (other.info_.uuid == info_.uuid) return "two contexts on one GPU cannot have peer access";
  const Scope scope(handle());
  if (!can_access(other.hold_.device)) return "the driver offers no peer access in this direction";
  switch (driver().cuCtxEnablePeerAccess(other.handle(), 0)) {
    case CUDA_SUCCESS:
    case CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED:
      if (std::count(other.accessors_.begin(), other.accessors_.end(), hold_.device) == 0)
        other.accessors_.push_back(hold_.device);
      return nullptr;
    case CUDA_ERROR_TOO_MANY_PEERS: return "the GPU has reached its limit of peers";
    default: return "the driver refused to enable peer access";
  }
}

std::string CudaContext::recipe(const KernelSource& source) {
  return cuda::recipe(source, info_.architecture, driver().version);
}

std::vector<std::string> CudaContext::system_includes() {
  return cuda::system_includes(driver().version);
}

Image CudaContext::compile(const Unit& unit) {
  return cuda::compile(unit, info_.architecture, driver().version);
}

std::unique_ptr<Module> CudaContext::load(const Image& image) {
  return std::make_unique<CudaModule>(handle(), info_, image);
}

std::unique_ptr<Module> CudaContext::adopt(NativeKernel native) {
  return std::make_unique<CudaModule>(handle(), info_, native);
}

TensorMap::Encoded CudaContext::encode(Address start, const TensorMapSpec& spec) {
  const Scope scope(handle());
  return encode_tensor_map(start, spec);
}

CUcontext CudaContext::context_of(peerlane::Stream given) const {
  auto* const stream = native_stream(given);
  CUcontext current = nullptr;
  if (!is_own_default(given)) PEERLANE_CU(cuCtxGetCurrent, &current);
  const Scope scope(current != nullptr ? current : handle());
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = driver().cuStreamIsCapturing(stream, &status);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || status != CU_STREAM_CAPTURE_STATUS_NONE) {
    raise(Errc::invalid_argument,
          "the stream is part of a graph capture, and a replay would not repeat this operation; "
          "call it outside the capture");
  }
  cuda::check(result, "cuStreamIsCapturing");
  CUcontext context = nullptr;
  PEERLANE_CU(cuStreamGetCtx, stream, &context);
  return context;
}

void CudaContext::check(peerlane::Stream stream) { context_of(stream); }

FencePtr CudaContext::record(peerlane::Stream stream) {
  auto* const callers = native_stream(stream);
  CUcontext context = context_of(stream);
  const Scope scope(context);
  // Another context may end before this one, so its events are not kept.
  EventPool* const home = context == handle() ? &events_ : nullptr;
  OwnedEvent event = home != nullptr ? home->take(context) : EventPool::create(context);
  unsigned long long id = 0;  // Unlike a handle, an id is never reused or shared.
  PEERLANE_CU(cuStreamGetId, callers, &id);
  PEERLANE_CU(cuEventRecord, event.get(), callers);
  const auto now = static_cast<std::uint64_t>(Clock::now().time_since_epoch().count());
  return std::make_shared<EventFence>(~id, now, std::move(event), home);
}

void CudaContext::order(peerlane::Stream stream, const Fence& fence) {
  auto* const callers = native_stream(stream);
  const Scope scope(context_of(stream));
  static_cast<const EventFence&>(fence).hold_back(callers);
}

Failure CudaContext::fault() {
  CUresult result = CUDA_SUCCESS;
  in_scope_if_possible(handle(), [&] { result = driver().cuStreamQuery(idle_stream_.get()); });
  return is_sticky(result) ? failure_of(result, "cuStreamQuery") : Failure{};
}

}  // namespace peerlane::backend::cuda
