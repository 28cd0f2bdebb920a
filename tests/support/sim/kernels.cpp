// Modules and launches. Kernels run through the host shim.
#include <cstring>

#include "tests/support/sim/cubin.hpp"
#include "tests/support/sim/machine.hpp"

namespace sim {
namespace {

namespace backend = peerlane::backend;

void load(Call& call, CUmodule* module, const void* image, unsigned /*count*/,
          CUjit_option* /*options*/, void** /*values*/) {
  CUcontext context = call.context();
  CubinHeader header;
  std::memcpy(&header, image, sizeof header);
  if (header.magic != CubinHeader::expected_magic) throw Refusal{CUDA_ERROR_INVALID_IMAGE};
  const int own = architecture_of(context->gpu);
  if (header.architecture / 10 != own / 10 || header.architecture > own)
    throw Refusal{CUDA_ERROR_NO_BINARY_FOR_GPU};
  call.synchronise(context);
  const std::string code(static_cast<const char*>(image) + sizeof header, header.code_bytes);
  *module = create(call.m.modules);
  (*module)->context = context;
  (*module)->code = std::make_shared<backend::host::HostModule>(backend::Image{code, {}});
}

void unload(Call& call, CUmodule module) {
  call.synchronise(call.live(call.m.modules, module)->context);
  call.m.modules.erase(module);
}

void get_function(Call& call, CUfunction* function, CUmodule module, const char* name) {
  const auto code = call.live(call.m.modules, module)->code;
  const backend::host::abi::Entry* entry = nullptr;
  if (peerlane::attempt([&] { entry = &code->find(name); })) throw Refusal{CUDA_ERROR_NOT_FOUND};
  *function = &module->functions[name];
  (*function)->context = module->context;
  (*function)->code = {new backend::host::HostFunction(*code, *entry),
                       [code](const auto* ended) { delete ended; }};
}

void load_library(Call& call, CUlibrary* library, const void* image, CUjit_option* /*options*/,
                  void** /*values*/, unsigned /*count*/, CUlibraryOption* /*library_options*/,
                  void** /*library_values*/, unsigned /*library_count*/) {
  CubinHeader header;
  std::memcpy(&header, image, sizeof header);
  *library = create(call.m.libraries);
  (*library)->image.assign(static_cast<const char*>(image), sizeof header + header.code_bytes);
}

void unload_library(Call& call, CUlibrary library) {
  for (const auto& [context, module] : call.live(call.m.libraries, library)->modules)
    unload(call, module);
  call.m.libraries.erase(library);
}

void get_kernel(Call& /*call*/, CUkernel* kernel, CUlibrary library, const char* name) {
  library->symbol = name;
  *kernel = reinterpret_cast<CUkernel>(library);
}

void function_of_kernel(Call& call, CUfunction* function, CUkernel kernel) {
  CUlibrary library = call.live(call.m.libraries, reinterpret_cast<CUlibrary>(kernel));
  CUmodule& module = library->modules[call.context()];
  if (module == nullptr) load(call, &module, library->image.data(), 0, nullptr, nullptr);
  get_function(call, function, module, library->symbol.c_str());
}

void load_function(Call& call, CUfunction function) { own(call, function); }

void get_attribute(Call& call, int* value, CUfunction_attribute which, CUfunction function) {
  const int dynamic = own(call, function).max_dynamic_shared;
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK           ? 1024
           : which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? dynamic
                                                                      : 0;
}

void set_attribute(Call& call, CUfunction function, CUfunction_attribute which, int value) {
  if (which == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED &&
      architecture_of(call.context()->gpu) >= 90) {
    own(call, function).largest_cluster = value != 0 ? 16 : 8;
    return;
  }
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > max_shared_bytes) {
    call.violate("an attribute that cannot be set so");
  }
  own(call, function).max_dynamic_shared = value;
}

void parameter(Call& call, CUfunction function, std::size_t index, std::size_t* offset,
               std::size_t* size) {
  const auto& parameters = own(call, function).code->parameters;
  if (index >= parameters.size()) throw Refusal{CUDA_ERROR_INVALID_VALUE};
  *offset = parameters[index].offset;
  *size = parameters[index].size;
}

std::vector<std::byte> take_arguments(const Call& call, const backend::Function& function,
                                      void** each, void** packed) {
  const auto& parameters = function.parameters;
  std::vector<std::byte> bytes(
      parameters.empty() ? 0 : parameters.back().offset + parameters.back().size);
  if (packed != nullptr) {
    if (*static_cast<std::size_t*>(packed[3]) != bytes.size())
      call.violate("arguments of the wrong size");
    std::memcpy(bytes.data(), packed[1], bytes.size());
    return bytes;
  }
  for (const backend::Parameter& one : parameters)
    std::memcpy(&bytes[one.offset], *each++, one.size);
  return bytes;
}

/// 0 for a parameter of another kind.
peerlane::Address pointer_in(const std::vector<std::byte>& arguments,
                             const backend::Parameter& parameter) {
  peerlane::Address address = 0;
  if (parameter.kind() == peerlane::detail::Kind::pointer)
    std::memcpy(&address, &arguments[parameter.offset], sizeof address);
  return address;
}

bool pointers_are_reachable(CUcontext context, const backend::Function& function,
                            const std::vector<std::byte>& arguments) {
  const Lock lock(machine().mutex);
  return std::all_of(function.parameters.begin(), function.parameters.end(), [&](const auto& one) {
    const peerlane::Address address = pointer_in(arguments, one);
    return address == 0 || reachable(context, {address, address + 1});
  });
}

bool is_dropped(CUcontext context, const backend::Function& function,
                const std::vector<std::byte>& arguments) {
  const Lock lock(machine().mutex);
  return std::any_of(function.parameters.begin(), function.parameters.end(), [&](const auto& one) {
    const peerlane::Address address = pointer_in(arguments, one);
    return address != 0 && link_is_broken(context, address);
  });
}

void launch(Call& call, CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
            unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
            CUstream stream_handle, void** each, void** packed) {
  const CUDA_KERNEL_NODE_PARAMS node{handle,  grid_x,       grid_y, grid_z, block_x, block_y,
                                     block_z, shared_bytes, each,   packed, nullptr, nullptr};
  CUstream stream = call.own_stream(stream_handle);
  enqueue(call, stream, launch_step(call, node));
}

}  // namespace

CUfunc_st& own(const Call& call, CUfunction function) {
  for (const auto& [handle, module] : call.m.modules) {
    for (const auto& [name, each] : module->functions) {
      if (&each == function && module->context == call.context()) return *function;
    }
  }
  call.violate("a function that is unloaded, or of another context", CUDA_ERROR_INVALID_HANDLE);
}

Step launch_step(const Call& call, const CUDA_KERNEL_NODE_PARAMS& launch) {
  const CUfunc_st& function = own(call, launch.func);
  const backend::Geometry geometry{{launch.gridDimX, launch.gridDimY, launch.gridDimZ},
                                   {launch.blockDimX, launch.blockDimY, launch.blockDimZ},
                                   launch.sharedMemBytes};
  const std::uint64_t threads =
      std::uint64_t{launch.blockDimX} * launch.blockDimY * launch.blockDimZ;
  if (geometry.empty() || threads == 0 || threads > 1024 ||
      geometry.shared_bytes > static_cast<unsigned>(function.max_dynamic_shared)) {
    call.violate("a shape beyond the limits");
  }
  std::uint64_t& largest = call.m.calls["blocks"];
  largest = std::max(largest, std::uint64_t{launch.gridDimX} * launch.gridDimY * launch.gridDimZ);
  return {.work = [geometry, code = function.code, context = function.context,
                   arguments =
                       take_arguments(call, *function.code, launch.kernelParams, launch.extra)] {
    if (!pointers_are_reachable(context, *code, arguments)) return CUDA_ERROR_ILLEGAL_ADDRESS;
    if (is_dropped(context, *code, arguments)) return CUDA_SUCCESS;
    const char* const fault = machine().runner.run(code->entry, geometry, arguments);
    return fault == nullptr ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
  }};
}

EntryPoints kernel_entry_points() {
  return {SIM_EXPORT(cuModuleLoadDataEx, 2010, load),
          SIM_EXPORT(cuLibraryLoadData, 12000, load_library),
          SIM_EXPORT(cuLibraryUnload, 12000, unload_library),
          SIM_EXPORT(cuLibraryGetKernel, 12000, get_kernel),
          SIM_EXPORT(cuKernelGetFunction, 12000, function_of_kernel),
          SIM_EXPORT(cuModuleUnload, 2000, unload),
          SIM_EXPORT(cuModuleGetFunction, 2000, get_function),
          SIM_EXPORT(cuFuncLoad, 12040, load_function),
          SIM_EXPORT(cuFuncGetAttribute, 2020, get_attribute),
          SIM_EXPORT(cuFuncSetAttribute, 9000, set_attribute),
          SIM_EXPORT(cuFuncGetParamInfo, 12040, parameter),
          SIM_EXPORT(cuLaunchKernel, 4000, launch)};
}

}  // namespace sim
