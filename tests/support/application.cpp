#include "tests/support/application.hpp"

#include "backend/cuda/driver.hpp"
#include "backend/cuda/gpus.hpp"
#include "backend/cuda/nvrtc.hpp"
#include "backend/cuda/pointer.hpp"

/// Calls a driver function that the library itself does not use.
#define PEERLANE_CU_UNLISTED(name, version, ...)                                             \
  cuda::check(                                                                               \
      reinterpret_cast<PFN_##name##_v##version>(driver().find(#name, version))(__VA_ARGS__), \
      #name)

namespace app {

namespace cuda = peerlane::backend::cuda;
using cuda::driver;
using peerlane::pointer_to;

bool has_primary_context(int gpu) {
  unsigned flags = 0;
  int active = 0;
  PEERLANE_CU_UNLISTED(cuDevicePrimaryCtxGetState, 7000, gpu, &flags, &active);
  return active != 0;
}

void* current_context() {
  CUcontext context = nullptr;
  PEERLANE_CU(cuCtxGetCurrent, &context);
  return context;
}

Context::Context(int gpu) : gpu_(gpu) {
  CUcontext context = nullptr;
  PEERLANE_CU(cuDevicePrimaryCtxRetain, &context, gpu);
  PEERLANE_CU(cuCtxPushCurrent, context);
}

Context::~Context() {
  CUcontext context = nullptr;
  driver().cuCtxPopCurrent(&context);
  driver().cuDevicePrimaryCtxRelease(gpu_);
}

Handle make_stream() {
  CUstream stream = nullptr;
  PEERLANE_CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return {stream, driver().cuStreamDestroy};
}

void synchronise(void* stream) { PEERLANE_CU(cuStreamSynchronize, static_cast<CUstream>(stream)); }

bool capture(void* stream, const std::function<void()>& action) {
  auto* const captured = static_cast<CUstream>(stream);
  PEERLANE_CU_UNLISTED(cuStreamBeginCapture, 10010, captured, CU_STREAM_CAPTURE_MODE_GLOBAL);
  action();
  return !peerlane::attempt([&] {
    CUgraph graph = nullptr;
    PEERLANE_CU_UNLISTED(cuStreamEndCapture, 10000, captured, &graph);
    PEERLANE_CU(cuGraphDestroy, graph);
  });
}

Graph::Graph(void* stream, const std::function<void()>& action) {
  auto* const captured = static_cast<CUstream>(stream);
  PEERLANE_CU_UNLISTED(cuStreamBeginCapture, 10010, captured, CU_STREAM_CAPTURE_MODE_GLOBAL);
  const peerlane::Failure failure = peerlane::attempt(action);
  CUgraph graph = nullptr;
  PEERLANE_CU_UNLISTED(cuStreamEndCapture, 10000, captured, &graph);
  const Handle ended(graph, driver().cuGraphDestroy);
  if (failure) peerlane::raise(failure);
  CUgraphExec executable = nullptr;
  PEERLANE_CU(cuGraphInstantiateWithFlags, &executable, graph, 0);
  executable_ = {executable, driver().cuGraphExecDestroy};
}

void Graph::replay(void* stream) const {
  PEERLANE_CU(cuGraphLaunch, static_cast<CUgraphExec>(executable_.get()),
              static_cast<CUstream>(stream));
}

void follow(void* stream, void* other) {
  CUcontext context = nullptr;
  PEERLANE_CU(cuStreamGetCtx, static_cast<CUstream>(other), &context);
  CUevent event = nullptr;
  {
    const cuda::Scope scope(context);
    PEERLANE_CU(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    PEERLANE_CU(cuEventRecord, event, static_cast<CUstream>(other));
  }
  const Handle ended(event, driver().cuEventDestroy);
  PEERLANE_CU(cuStreamGetCtx, static_cast<CUstream>(stream), &context);
  const cuda::Scope scope(context);
  PEERLANE_CU(cuStreamWaitEvent, static_cast<CUstream>(stream), event, 0);
}

namespace {

constexpr std::uint64_t unit = 2 << 20;

void set_access(CUdeviceptr start, std::uint64_t bytes, int gpu) {
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, gpu},
                               CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  PEERLANE_CU(cuMemSetAccess, start, peerlane::round_up(bytes, unit), &access, 1);
}

void map_in_a_row(int gpu, CUdeviceptr start, std::uint64_t bytes, bool is_exportable) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu};
  if (is_exportable) properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  for (CUdeviceptr at = start; at < start + bytes; at += unit) {
    CUmemGenericAllocationHandle memory = 0;
    PEERLANE_CU(cuMemCreate, &memory, unit, &properties, 0);
    PEERLANE_CU(cuMemMap, at, unit, 0, memory, 0);
    PEERLANE_CU(cuMemRelease, memory);
  }
  set_access(start, bytes, gpu);
}

Handle allocate_virtual(int gpu, std::uint64_t bytes, bool is_exportable) {
  bytes = peerlane::round_up(bytes, unit);
  CUdeviceptr start = 0;
  PEERLANE_CU(cuMemAddressReserve, &start, bytes + unit, 0, 0, 0);
  map_in_a_row(gpu, start, bytes, is_exportable);
  return {pointer_to(start), [=](void* memory) {
            unmap(memory, bytes);
            PEERLANE_CU(cuMemAddressFree, start, bytes + unit);
          }};
}

}  // namespace

Handle allocate(const Context& context, Memory kind, std::uint64_t bytes) {
  if (kind >= Memory::vmm)
    return allocate_virtual(context.gpu(), bytes, kind == Memory::exportable);
  CUdeviceptr start = 0;
  if (kind == Memory::plain) {
    PEERLANE_CU(cuMemAlloc, &start, bytes);
    return {pointer_to(start), [=](void*) { driver().cuMemFree(start); }};
  }
  PEERLANE_CU_UNLISTED(cuMemAllocAsync, 11020, &start, bytes, nullptr);
  synchronise(nullptr);
  return {pointer_to(start),
          [=](void*) { PEERLANE_CU_UNLISTED(cuMemFreeAsync, 11020, start, nullptr); }};
}

void grant(void* memory, std::uint64_t bytes, int gpu) {
  const cuda::PointerAttributes found(peerlane::address_of(memory));
  if (found.pool == nullptr) return set_access(peerlane::address_of(memory), bytes, gpu);
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, gpu},
                               CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  PEERLANE_CU_UNLISTED(cuMemPoolSetAccess, 11020, found.pool, &access, 1);
}

void unmap(void* memory, std::uint64_t bytes) {
  for (std::uint64_t at = 0; at < bytes; at += unit)
    PEERLANE_CU(cuMemUnmap, peerlane::address_of(memory) + at, unit);
}

void map_anew(const Context& context, void* memory, std::uint64_t bytes) {
  map_in_a_row(context.gpu(), peerlane::address_of(memory), bytes, true);
}

void load(const Code& code) {
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  PEERLANE_CU(cuModuleLoadDataEx, &module, code.bytes.data(), 0, nullptr, nullptr);
  PEERLANE_CU(cuModuleGetFunction, &function, module, code.symbol.c_str());
  PEERLANE_CU(cuFuncLoad, function);
  PEERLANE_CU(cuModuleUnload, module);
}

Code build(int gpu, const std::string& source, const std::string& entry,
           const std::string& target) {
  const auto image = cuda::compile({{.source = source, .target = target}, {entry}},
                                   cuda::list_gpus().at(static_cast<std::size_t>(gpu)).architecture,
                                   driver().version);
  return {image.code, image.entries[0].symbol};
}

bool has_function(void* module, const std::string& symbol) {
  CUfunction function = nullptr;
  return driver().cuModuleGetFunction(&function, static_cast<CUmodule>(module), symbol.c_str()) ==
         CUDA_SUCCESS;
}

Library::Library(const Code& code) {
  CUlibrary loaded = nullptr;
  PEERLANE_CU_UNLISTED(cuLibraryLoadData, 12000, &loaded, code.bytes.data(), nullptr, nullptr, 0,
                       nullptr, nullptr, 0);
  owner = {loaded,
           [](CUlibrary library) { PEERLANE_CU_UNLISTED(cuLibraryUnload, 12000, library); }};
  PEERLANE_CU_UNLISTED(cuLibraryGetKernel, 12000, &kernel, loaded, code.symbol.c_str());
}

Kernel::Kernel(const Context& context, const std::string& source, const std::string& entry) {
  const Code code = build(context.gpu(), source, entry);
  CUmodule module = nullptr;
  PEERLANE_CU(cuModuleLoadDataEx, &module, code.bytes.data(), 0, nullptr, nullptr);
  module_ = {module, driver().cuModuleUnload};
  PEERLANE_CU(cuModuleGetFunction, &function_, module, code.symbol.c_str());
  PEERLANE_CU(cuFuncLoad, function_);
}

void Kernel::launch_with(void* stream, unsigned threads, std::vector<void*> arguments) const {
  PEERLANE_CU(cuLaunchKernel, function_, 1, 1, 1, threads, 1, 1, 0, static_cast<CUstream>(stream),
              arguments.data(), nullptr);
}

}  // namespace app
