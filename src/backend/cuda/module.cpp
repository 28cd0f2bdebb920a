#include "backend/cuda/module.hpp"

#include <elf.h>

#include <array>
#include <cstring>

#include "backend/cuda/function.hpp"

namespace peerlane::backend::cuda {
namespace {

template <class T>
bool read_at(std::string_view code, std::uint64_t offset, T& value) {
  if (offset > code.size() || sizeof value > code.size() - offset) return false;
  std::memcpy(&value, &code[offset], sizeof value);
  return true;
}

/// The driver is not told an image's size, and would read past the end of one that was cut short.
bool is_whole(std::string_view code) {
  const auto fits = [&](std::uint64_t offset, std::uint64_t bytes) {
    return offset <= code.size() && bytes <= code.size() - offset;
  };
  if (code.starts_with("\x50\xed\x55\xba")) {
    struct {
      std::uint32_t magic;
      std::uint16_t version;
      std::uint16_t header_bytes;
      std::uint64_t body_bytes;
    } fatbin{};
    return read_at(code, 0, fatbin) && fits(fatbin.header_bytes, fatbin.body_bytes);
  }
  if (!code.starts_with(ELFMAG)) return code.size() > 16;
  Elf64_Ehdr elf{};
  if (!read_at(code, 0, elf) || !fits(elf.e_phoff, std::uint64_t{elf.e_phnum} * elf.e_phentsize))
    return false;
  for (std::uint64_t i = 0; i < elf.e_shnum; ++i) {
    Elf64_Shdr section{};
    if (!read_at(code, elf.e_shoff + i * elf.e_shentsize, section)) return false;
    if (section.sh_type == SHT_PROGBITS && !fits(section.sh_offset, section.sh_size)) return false;
  }
  return true;
}

CUmodule load(const DeviceInfo& device, const std::string& code) {
  if (!is_whole(code)) {
    raise(Errc::invalid_argument,
          "the image ends early, after {} bytes; pass a whole cubin, fatbin or PTX", code.size());
  }
  std::array<char, 4096> log{};
  std::array options{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  std::array<void*, 2> values{log.data(), pointer_to(log.size() - 1)};
  CUmodule module = nullptr;
  const CUresult result = driver().cuModuleLoadDataEx(&module, code.c_str(), options.size(),
                                                      options.data(), values.data());
  switch (result) {
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
      raise(Errc::invalid_argument,
            "the code is not for {}, which is {}; build it for that, or as PTX", device.name,
            device.architecture);
    case CUDA_ERROR_INVALID_PTX:
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
      raise(Errc::compile_failed,
            "the driver, of CUDA {}.{}, cannot compile this PTX for {}; fix it, or build a "
            "cubin:\n{}",
            driver().version / 1000, driver().version % 1000 / 10, device.architecture, log.data());
    case CUDA_ERROR_INVALID_IMAGE:
    case CUDA_ERROR_INVALID_SOURCE:
      raise(Errc::invalid_argument,
            "the driver does not accept the image; pass a cubin, a fatbin or PTX");
    default: check(result, "cuModuleLoadDataEx");
  }
  return module;
}

}  // namespace

CudaModule::CudaModule(CUcontext context, const DeviceInfo& device, const Image& image)
    : context_(context) {
  const Scope scope(context);
  module_ = {context, load(device, image.code)};
  for (const Image::Entry& entry : image.entries) {
    CUfunction handle = nullptr;
    const CUresult result =
        driver().cuModuleGetFunction(&handle, module_.get(), entry.symbol.c_str());
    if (result == CUDA_ERROR_NOT_FOUND) {
      raise(Errc::not_found, "the image has no kernel {}; `cuobjdump -symbols` lists its names",
            quote(entry.symbol));
    }
    check(result, "cuModuleGetFunction");
    auto function = std::make_unique<CudaFunction>(*this, context, device, handle, entry.kinds);
    function->take_over();
    functions.push_back(std::move(function));
  }
}

CudaModule::CudaModule(CUcontext context, const DeviceInfo& device, NativeKernel native)
    : context_(context) {
  const Scope scope(context);
  if (native.kernel != nullptr) PEERLANE_CU(cuKernelGetFunction, &native.function, native.kernel);
  functions.push_back(
      std::make_unique<CudaFunction>(*this, context, device, native.function, std::nullopt));
}

void CudaModule::call(const std::function<void(void*)>& hook) const {
  const Scope scope(context_);
  hook(module_.get());
}

}  // namespace peerlane::backend::cuda
