// Devices, contexts and peer access.
#include <algorithm>
#include <cstdio>
#include <cstring>

#include "tests/support/sim/machine.hpp"

namespace sim {
namespace {

int checked(const Call& call, CUdevice device) {
  if (device < 0 || device >= call.m.config.gpus) throw Refusal{CUDA_ERROR_INVALID_DEVICE};
  return device;
}

void init(Call& call, unsigned /*flags*/) {
  if (call.m.config.gpus == 0) throw Refusal{CUDA_ERROR_NO_DEVICE};
  call.m.initialised = true;
}

void error_name(Call& /*call*/, CUresult result, const char** text) {
  *text =
      result == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "CUDA_ERROR_SIMULATED";
}
void error_text(Call& /*call*/, CUresult /*result*/, const char** text) { *text = "simulated"; }

void count(Call& call, int* gpus) { *gpus = call.m.config.gpus; }
void get(Call& call, CUdevice* device, int ordinal) { *device = checked(call, ordinal); }

void name(Call& call, char* text, int size, CUdevice device) {
  std::snprintf(text, static_cast<std::size_t>(size), "Simulated GPU %d", checked(call, device));
}

void uuid(Call& call, CUuuid* id, CUdevice device) {
  std::memset(id->bytes, 0xa0 + card_of(checked(call, device)), sizeof id->bytes);
}

void pci_address(Call& call, char* text, int size, CUdevice device) {
  std::snprintf(text, static_cast<std::size_t>(size), "5100:%02X:00.0",
                card_of(checked(call, device)));
}

void total_memory(Call& call, std::size_t* bytes, CUdevice /*device*/) {
  *bytes = call.m.config.memory_bytes;
}

void attribute(Call& call, int* value, CUdevice_attribute which, CUdevice device) {
  const int architecture = architecture_of(checked(call, device));
  const std::map<CUdevice_attribute, int> values{
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, architecture / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, architecture % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, multiprocessors},
      {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
      {CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
       call.m.config.exports && call.m.config.vmm},
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, call.m.config.vmm},
      {static_cast<CUdevice_attribute>(145), call.m.config.host_vmm},  // By name only since 13.0.
      {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 0},
      {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED,
       !call.m.config.without_gpu_direct.contains(device)},
      {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING,
       call.m.config.with_unordered_rdma.contains(device)
           ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE
           : CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER},
      {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS,
       CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST},
      {CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 1},
      {CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, 1},
      {CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, architecture >= 90},
      {CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED, architecture >= 90},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, 0x7fffffff},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65535},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 65535},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, max_shared_bytes}};
  if (!values.contains(which)) call.violate("an attribute that is not simulated");
  *value = values.at(which);
}

bool may_peer(const Call& call, int from, int to) {
  return from != to && !call.m.config.without_peer_access.contains({from, to});
}

void can_access_peer(Call& call, int* possible, CUdevice from, CUdevice to) {
  *possible = may_peer(call, checked(call, from), checked(call, to)) ? 1 : 0;
}

void enable_peer(Call& call, CUcontext peer, unsigned /*flags*/) {
  CUcontext self = call.context();
  if (call.live(call.m.contexts, peer) == self)
    call.violate("its own context", CUDA_ERROR_INVALID_CONTEXT);
  if (!may_peer(call, self->gpu, peer->gpu)) throw Refusal{CUDA_ERROR_PEER_ACCESS_UNSUPPORTED};
  if (self->peers.contains(peer)) throw Refusal{CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED};
  if (std::ssize(self->peers) >= call.m.config.max_peers) throw Refusal{CUDA_ERROR_TOO_MANY_PEERS};
  self->peers.insert(peer);
}

CUcontext new_context(Call& call, CUdevice device) {
  call.unsafe_during_capture();
  const int gpu = checked(call, device);
  CUcontext context = create(call.m.contexts);
  context->gpu = gpu;
  context->default_stream = create_stream(context);
  return context;
}

void end_context(Call& call, CUcontext context) {
  call.synchronise(context);
  Machine& m = call.m;
  m.streams.erase(context->default_stream);
  const auto owned = [&](const auto& entry) { return entry.second->context == context; };
  const std::size_t left = std::erase_if(m.streams, owned) + std::erase_if(m.events, owned) +
                           std::erase_if(m.modules, owned) +
                           std::erase_if(m.allocations, [&](const auto& entry) {
                             return entry.second.context == context;
                           });
  for (const auto& [handle, other] : m.contexts) other->peers.erase(context);
  m.contexts.erase(context);
  if (left > 0) call.violate(std::to_string(left) + " objects outlived their context");
}

CUcontext find_primary(const Call& call, CUdevice device) {
  for (const auto& [handle, context] : call.m.contexts) {
    if (context->gpu == device && context->retains > 0) return handle;
  }
  return nullptr;
}

void retain_primary(Call& call, CUcontext* context, CUdevice device) {
  *context = find_primary(call, device);
  if (*context == nullptr) *context = new_context(call, device);
  ++(*context)->retains;
}

void release_primary(Call& call, CUdevice device) {
  CUcontext context = find_primary(call, device);
  if (context == nullptr) call.violate("a release without a retain");
  if (--context->retains == 0) end_context(call, context);
}

void primary_state(Call& call, CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = find_primary(call, checked(call, device)) != nullptr ? 1 : 0;
}

void create_context(Call& call, CUcontext* context, unsigned /*flags*/, CUdevice device) {
  *context = new_context(call, device);
  context_stack().push_back(*context);
}

void synchronise_context(Call& call) {
  for (const auto& [handle, stream] : call.m.streams) {
    if (stream->context == call.context()) call.illegal_in(stream->capture);
  }
  call.synchronise(call.context(), false);
}

void destroy_context(Call& call, CUcontext context) {
  if (call.live(call.m.contexts, context)->retains > 0) call.violate("a primary context");
  end_context(call, context);
}

// Resources are not simulated: a green context differs from the primary one by its handle and its
// streams.
void get_resource(Call& /*call*/, CUdevice /*device*/, CUdevResource* resource,
                  CUdevResourceType type) {
  resource->type = type;
}

void split_resource(Call& /*call*/, CUdevResource* parts, unsigned* count,
                    const CUdevResource* whole, CUdevResource* /*rest*/, unsigned /*flags*/,
                    unsigned /*min_count*/) {
  *parts = *whole;
  *count = 1;
}

void describe_resources(Call& /*call*/, CUdevResourceDesc* description, CUdevResource* resources,
                        unsigned /*count*/) {
  *description = reinterpret_cast<CUdevResourceDesc>(resources);
}

void create_green(Call& call, CUgreenCtx* green, CUdevResourceDesc /*description*/, CUdevice device,
                  unsigned /*flags*/) {
  CUcontext context = new_context(call, device);
  retain_primary(call, &context->primary, device);
  *green = reinterpret_cast<CUgreenCtx>(context);
}

void from_green(Call& call, CUcontext* context, CUgreenCtx green) {
  *context = call.live(call.m.contexts, reinterpret_cast<CUcontext>(green));
}

void destroy_green(Call& call, CUgreenCtx green) {
  CUcontext context = call.live(call.m.contexts, reinterpret_cast<CUcontext>(green));
  const int gpu = context->gpu;
  end_context(call, context);
  release_primary(call, gpu);
}

void get_device(Call& call, CUdevice* device) { *device = call.context()->gpu; }

void get_current(Call& /*call*/, CUcontext* context) {
  *context = context_stack().empty() ? nullptr : context_stack().back();
}

void push(Call& call, CUcontext context) {
  context_stack().push_back(call.live(call.m.contexts, context));
}

void pop(Call& call, CUcontext* context) {
  if (context_stack().empty()) call.violate("no context is current", CUDA_ERROR_INVALID_CONTEXT);
  *context = context_stack().back();
  context_stack().pop_back();
}

void flush_rdma_writes(Call& call, CUflushGPUDirectRDMAWritesTarget /*target*/,
                       CUflushGPUDirectRDMAWritesScope /*scope*/) {
  if (!call.m.config.with_unordered_rdma.contains(call.context()->gpu))
    call.violate("a flush of a GPU that needs none");
}

void exchange_mode(Call& /*call*/, CUstreamCaptureMode* mode) { std::swap(*mode, capture_mode()); }

}  // namespace

int architecture_of(int gpu) {
  const std::vector<int>& known = machine().config.architectures;
  return gpu < std::ssize(known) ? known[static_cast<std::size_t>(gpu)] : 90;
}

int card_of(int gpu) {
  const std::vector<int>& visible = machine().config.cards;
  return visible.empty() ? gpu : visible[static_cast<std::size_t>(gpu)];
}

EntryPoints context_entry_points() {
  return {SIM_EXPORT(cuInit, 2000, init),
          SIM_EXPORT(cuGetErrorName, 6000, error_name),
          SIM_EXPORT(cuGetErrorString, 6000, error_text),
          SIM_EXPORT(cuDeviceGetCount, 2000, count),
          SIM_EXPORT(cuDeviceGet, 2000, get),
          SIM_EXPORT(cuDeviceGetName, 2000, name),
          SIM_EXPORT(cuDeviceGetUuid, 11040, uuid),
          SIM_EXPORT(cuDeviceGetPCIBusId, 4010, pci_address),
          SIM_EXPORT(cuDeviceTotalMem, 3020, total_memory),
          SIM_EXPORT(cuDeviceGetAttribute, 2000, attribute),
          SIM_EXPORT(cuDeviceCanAccessPeer, 4000, can_access_peer),
          SIM_EXPORT(cuCtxEnablePeerAccess, 4000, enable_peer),
          SIM_EXPORT(cuDevicePrimaryCtxRetain, 7000, retain_primary),
          SIM_EXPORT(cuDevicePrimaryCtxRelease, 11000, release_primary),
          SIM_EXPORT(cuDevicePrimaryCtxGetState, 7000, primary_state),
          SIM_EXPORT(cuCtxCreate, 3020, create_context),
          SIM_EXPORT(cuCtxSynchronize, 2000, synchronise_context),
          SIM_EXPORT(cuCtxDestroy, 4000, destroy_context),
          SIM_EXPORT(cuCtxGetCurrent, 4000, get_current),
          SIM_EXPORT(cuCtxGetDevice, 2000, get_device),
          SIM_EXPORT(cuDeviceGetDevResource, 12040, get_resource),
          SIM_EXPORT(cuDevSmResourceSplitByCount, 12040, split_resource),
          SIM_EXPORT(cuDevResourceGenerateDesc, 12040, describe_resources),
          SIM_EXPORT(cuGreenCtxCreate, 12040, create_green),
          SIM_EXPORT(cuCtxFromGreenCtx, 12040, from_green),
          SIM_EXPORT(cuGreenCtxDestroy, 12040, destroy_green),
          SIM_EXPORT(cuFlushGPUDirectRDMAWrites, 11030, flush_rdma_writes),
          SIM_EXPORT(cuCtxPushCurrent, 4000, push),
          SIM_EXPORT(cuCtxPopCurrent, 4000, pop),
          SIM_EXPORT(cuThreadExchangeStreamCaptureMode, 10010, exchange_mode)};
}

}  // namespace sim
