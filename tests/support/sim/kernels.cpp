// Modules and launches. Kernels run through the host shim.
#include <cstring>
#include <optional>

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

/// The pointers, and the words of other arguments that look like one: structs carry addresses too.
std::vector<peerlane::Address> addresses_in(const backend::Function& function,
                                            const std::vector<std::byte>& arguments) {
  std::vector<peerlane::Address> found;
  for (const backend::Parameter& one : function.parameters) {
    const bool is_pointer = one.kind() == peerlane::detail::Kind::pointer;
    for (std::size_t at = 0; at + 8 <= one.size && (is_pointer || one.size > 8); at += 8) {
      peerlane::Address address = 0;
      std::memcpy(&address, &arguments[one.offset + at], sizeof address);
      if (is_pointer ? address != 0 : allocation_at(address) != nullptr) found.push_back(address);
    }
  }
  return found;
}

/// How a kernel ends that does not get to run.
std::optional<CUresult> obstacle_to(CUcontext context,
                                    const std::vector<peerlane::Address>& addresses) {
  const Lock lock(machine().mutex);
  std::optional<CUresult> obstacle;
  for (const peerlane::Address address : addresses) {
    if (!reachable(context, {address, address + 1})) return CUDA_ERROR_ILLEGAL_ADDRESS;
    if (link_is_broken(context, address))
      obstacle = machine().config.lies_fault ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
  }
  return obstacle;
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

bool is_loaded(CUfunction function) {
  for (const auto& [handle, module] : machine().modules) {
    for (const auto& [name, each] : module->functions) {
      if (&each == function) return true;
    }
  }
  return false;
}

CUfunc_st& own(const Call& call, CUfunction function) {
  if (is_loaded(function) && without_green(function->context) == without_green(call.context()))
    return *function;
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
  const std::vector<std::byte> arguments =
      take_arguments(call, *function.code, launch.kernelParams, launch.extra);
  return {.work =
              [geometry, code = function.code, context = function.context, arguments,
               addresses = addresses_in(*function.code, arguments)] {
                if (const std::optional<CUresult> obstacle = obstacle_to(context, addresses))
                  return *obstacle;
                const char* const fault = machine().runner.run(code->entry, geometry, arguments);
                return fault == nullptr ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
              },
          .function = launch.func};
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
