#include "backend/cuda/context.hpp"

#include <algorithm>
#include <utility>

#include "backend/cuda/callers_stream.hpp"
#include "backend/cuda/capture.hpp"
#include "backend/cuda/gpus.hpp"
#include "backend/cuda/host_segments.hpp"
#include "backend/cuda/module.hpp"
#include "backend/cuda/nvrtc.hpp"
#include "backend/cuda/pointer.hpp"
#include "backend/cuda/sharing.hpp"
#include "backend/cuda/stream.hpp"
#include "backend/cuda/stuck.hpp"
#include "backend/cuda/tensor_map.hpp"
#include "backend/open.hpp"
#include "base/environment.hpp"
#include "base/thread.hpp"
#include "base/topology.hpp"

namespace peerlane::backend::cuda {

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
  run_or_defer(nullptr, [is_own = owned, ended = context, gpu = device] {
    is_own ? driver().cuCtxDestroy(ended) : driver().cuDevicePrimaryCtxRelease(gpu);
  });
}

CudaContext::CudaContext(int ordinal, DeviceInfo info, bool private_context)
    : ordinal_(ordinal),
      info_(std::move(info)),
      peer_access_is_off_(environment("PEERLANE_PEER_ACCESS") == "0"),
      hold_(ordinal, private_context),
      idle_stream_(create_stream(handle())) {
  check_not_stuck();
  const Topology topology;
  numa_nodes_ = topology.nodes_with_cpus();
  if (numa_nodes_ < 2) return;
  if (const auto node = topology.numa_node(backend::pci_address(info_.uuid)))
    near_cpus_ = topology.cpus(*node);
}

// Its threads spin, so they must not crowd onto a node of which the process has less than half of
// an even share.
void CudaContext::adopt_thread() noexcept {
  confine_thread(near_cpus_, 2 * numa_nodes_);
  Scope::adopt(handle());
}

std::unique_ptr<Stream> CudaContext::make_stream(std::function<void()> /*on_fence*/) {
  return std::make_unique<CudaStream>(create_stream(handle()), events_);
}

std::unique_ptr<LaunchGraph> CudaContext::make_graph(std::span<const Launch> launches) {
  return std::make_unique<LaunchChain>(handle(), launches);
}

std::unique_ptr<Stream> CudaContext::make_urgent_stream() {
  return std::make_unique<CudaStream>(create_stream(handle(), true), events_);
}

Address CudaContext::allocate(Space space, std::uint64_t bytes) {
  CUdeviceptr device = 0;
  void* pinned = nullptr;
  CUresult result = CUDA_SUCCESS;
  const auto call = [&] {
    const Scope scope(handle());
    result = space == Space::device
                 ? driver().cuMemAlloc(&device, bytes)
                 : driver().cuMemHostAlloc(&pinned, bytes, CU_MEMHOSTALLOC_PORTABLE);
  };
  space == Space::device ? call() : run_on_cpus(near_cpus_, call);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return 0;
  cuda::check(result, space == Space::device ? "cuMemAlloc" : "cuMemHostAlloc");
  return space == Space::device ? device : address_of(pinned);
}

std::shared_ptr<Segment> CudaContext::allocate_virtual(Space space, std::uint64_t bytes) {
  if (space == Space::device) return vmm_.allocate(writers(), bytes, false);
  std::shared_ptr<Segment> pinned;
  run_on_cpus(near_cpus_, [&] { pinned = vmm_.allocate_pinned(pinned_for_, bytes); });
  return pinned;
}

void CudaContext::share_pinned_with(const Context& other) {
  const CUdevice gpu = static_cast<const CudaContext&>(other).hold_.device;
  if (std::ranges::count(pinned_for_, gpu) == 0) pinned_for_.push_back(gpu);
}

void CudaContext::free(Space space, Extent extent) noexcept {
  run_or_defer(handle(), [space, start = extent.begin] {
    space == Space::device ? driver().cuMemFree(start) : driver().cuMemFreeHost(pointer_to(start));
  });
}

Inspection CudaContext::inspect(Extent extent) {
  auto [found, allocation, parts] = inspect_pointer(handle(), ordinal_, extent, peers_);
  found.segment = share_parts(handle(), std::move(parts), found.sharing);
  if (allocation != 0 && closed_.contains(allocation, extent.begin, peers_))
    found.reach.closed_to = ~0U;
  return found;
}

std::shared_ptr<ApplicationSegment> CudaContext::share(Extent extent, Sharing sharing) {
  return share_memory(handle(), extent, sharing);
}

// Nothing may fail once it is registered, since undoing that waits for running kernels.
std::shared_ptr<void> CudaContext::pin(Extent extent) {
  if (!has_attribute(hold_.device, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM))
    raise(Errc::unavailable, "the GPU sees host memory at other addresses");
  void* const start = pointer_to(extent.begin);
  run_on_cpus(near_cpus_, [&] {
    const Scope scope(handle());
    PEERLANE_CU(cuMemHostRegister, start, extent.size(),
                CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
  });
  return {start, [context = handle()](void* ended) {
            run_or_defer(context, [ended] { driver().cuMemHostUnregister(ended); });
          }};
}

std::vector<CUdevice> CudaContext::writers() const {
  std::vector<CUdevice> devices{hold_.device};
  for (const Peer& peer : peers_) {
    if (std::count(devices.begin(), devices.end(), peer.gpu) == 0) devices.push_back(peer.gpu);
  }
  return devices;
}

std::shared_ptr<Segment> CudaContext::make_segment(std::uint64_t bytes) {
  return vmm_.allocate(writers(), bytes, true);
}

std::unique_ptr<Mapping> CudaContext::map(const Export& memory) {
  return memory.ipc_handle.empty() ? vmm_.map(hold_.device, memory)
                                   : open_ipc_handle(handle(), memory);
}

std::shared_ptr<Segment> CudaContext::make_host_segment(std::uint64_t bytes) {
  return pin_segment(*this, arena_.make_segment(bytes));
}

std::unique_ptr<Mapping> CudaContext::map_host_segment(const Export& memory) {
  return map_and_pin(*this, memory);
}

bool CudaContext::may_reach(const std::string& uuid) {
  if (peer_access_is_off_) return false;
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

RdmaWrites CudaContext::rdma_writes() {
  const Scope scope(nullptr);
  const auto get = [&](CUdevice_attribute attribute) {
    int value = 0;
    PEERLANE_CU(cuDeviceGetAttribute, &value, attribute, hold_.device);
    return value;
  };
  if (get(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) == 0) return RdmaWrites::unsupported;
  if (get(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >=
      CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER)
    return RdmaWrites::ordered;
  const int flushes = get(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
  return (flushes & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST) != 0 ? RdmaWrites::need_flush
                                                                      : RdmaWrites::unsupported;
}

void CudaContext::flush_rdma_writes() {
  const Scope scope(handle());
  PEERLANE_CU(cuFlushGPUDirectRDMAWrites, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
              CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES);
}

// Access is never disabled again: the driver keeps no count, and the application may rely on it.
const char* CudaContext::enable_peer(Context& peer) {
  auto& other = static_cast<CudaContext&>(peer);
  if (other.info_.uuid == info_.uuid) return "two contexts on one GPU cannot have peer access";
  if (peer_access_is_off_) return "PEERLANE_PEER_ACCESS is 0";
  const Scope scope(handle());
  if (!can_access(other.hold_.device)) return "the driver offers no peer access in this direction";
  switch (driver().cuCtxEnablePeerAccess(other.handle(), 0)) {
    case CUDA_SUCCESS:
    case CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED:
      other.peers_.push_back({handle(), hold_.device});
      return nullptr;
    case CUDA_ERROR_TOO_MANY_PEERS: return "the GPU has reached its limit of peers";
    default: return "the driver refused to enable peer access";
  }
}

void CudaContext::shun_peer(Context& peer) noexcept {
  std::erase_if(static_cast<CudaContext&>(peer).peers_,
                [&](const Peer& each) { return each.context == handle(); });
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
  check_not_stuck();
  return std::make_unique<CudaModule>(handle(), info_, image);
}

std::unique_ptr<Module> CudaContext::adopt(NativeKernel native) {
  check_not_stuck();
  return std::make_unique<CudaModule>(handle(), info_, native);
}

TensorMap::Encoded CudaContext::encode(Address start, const TensorMapSpec& spec) {
  const Scope scope(handle());
  return encode_tensor_map(start, spec);
}

void CudaContext::check(peerlane::Stream stream) {
  const CallersStream checked(stream, handle(), hold_.device);
}

FencePtr CudaContext::record(peerlane::Stream stream) {
  const CallersStream callers(stream, handle(), hold_.device);
  // Another context may end before this one, so its events are not kept.
  EventPool* const home = callers.context() == handle() ? &events_ : nullptr;
  OwnedEvent event = home != nullptr ? home->take(handle()) : EventPool::create(callers.context());
  unsigned long long id = 0;  // Unlike a handle, an id is never reused or shared.
  PEERLANE_CU(cuStreamGetId, callers.handle(), &id);
  PEERLANE_CU(cuEventRecord, event.get(), callers.handle());
  static std::atomic<std::uint64_t> records;  // Several contexts may record on one stream.
  return std::make_shared<EventFence>(~id, ++records, std::move(event), home);
}

void CudaContext::order(peerlane::Stream stream, const Fence& fence) {
  const CallersStream callers(stream, handle(), hold_.device);
  static_cast<const EventFence&>(fence).hold_back(callers.handle());
}

void CudaContext::borrow(peerlane::Stream stream, const std::function<void(Stream&, bool)>& work) {
  const CallersStream callers(stream, handle(), hold_.device);
  CudaStream borrowed(callers, events_);
  Failure refusal;
  Scope::adopt_during(callers.context(), [&] {
    refusal = attempt([&] { work(borrowed, callers.context() == handle()); });
  });
  if (refusal) raise(refusal);
}

std::unique_ptr<Capture> CudaContext::capture(peerlane::Stream stream) {
  auto capture = std::make_unique<CudaCapture>(stream, handle(), hold_.device, events_);
  return capture->is_active() ? std::move(capture) : nullptr;
}

Failure CudaContext::fault() {
  CUresult result = CUDA_SUCCESS;
  in_scope_if_possible(handle(), [&] { result = driver().cuStreamQuery(idle_stream_.get()); });
  return is_sticky(result) ? failure_of(result, "cuStreamQuery") : Failure{};
}

void CudaContext::check_not_stuck() {
  if (!has_stuck_stream(handle())) return;
  raise(Errc::unavailable,
        "{} is stuck in a probe of peer access or in a copy, and a load there would wait for it; "
        "restart the "
        "process with PEERLANE_PEER_ACCESS=0",
        info_.name);
}

}  // namespace peerlane::backend::cuda
