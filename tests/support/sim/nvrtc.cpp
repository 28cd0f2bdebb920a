// An NVRTC that compiles for the host, and remembers what it has compiled.
#include <nvrtc.h>

#include <array>
#include <cstring>

#include "backend/host/compiler.hpp"
#include "tests/support/sim/cubin.hpp"
#include "tests/support/sim/machine.hpp"

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): NVRTC's names

struct _nvrtcProgram {
  peerlane::KernelSource source;
  std::string log;
  std::string cubin;
  std::string kinds;
};

namespace {

namespace backend = peerlane::backend;

constexpr std::array architectures{80, 89, 90, 100};

backend::Image compile_once(const peerlane::KernelSource& source) {
  static std::mutex mutex;
  static std::map<std::string, backend::Image> images;
  const std::lock_guard lock(mutex);
  const std::string key = source.entry + '\n' + source.source;
  if (!images.contains(key)) {
    backend::Image image = backend::host::compile(source);
    const backend::host::Module module(image);
    for (const backend::Parameter& one : module.parameters) image.kinds.push_back(one.kind);
    images[key] = image;
  }
  return images[key];
}

nvrtcResult give(const std::string& bytes, char* place) {
  bytes.copy(place, bytes.size());
  return NVRTC_SUCCESS;
}

template <class T>
nvrtcResult give(T value, T* place) {
  *place = value;
  return NVRTC_SUCCESS;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = CUDA_VERSION / 1000;
  return give(0, minor);
}

const char* nvrtcGetErrorString(nvrtcResult /*result*/) { return "NVRTC_ERROR_SIMULATED"; }

nvrtcResult nvrtcGetNumSupportedArchs(int* numArchs) {
  return give(int{architectures.size()}, numArchs);
}

nvrtcResult nvrtcGetSupportedArchs(int* supportedArchs) {
  std::copy(architectures.begin(), architectures.end(), supportedArchs);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* prog, const char* src, const char* name,
                               int /*numHeaders*/, const char* const* /*headers*/,
                               const char* const* /*includeNames*/) {
  // The host compiler brings its own prelude, and numbers the lines itself.
  const std::string_view text = src;
  const std::size_t user_text = text.find('\n', text.find("#line 1")) + 1;
  *prog = new _nvrtcProgram;
  (*prog)->source = {.source = std::string(text.substr(user_text)), .name = name};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* prog) {
  delete std::exchange(*prog, nullptr);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcAddNameExpression(nvrtcProgram prog, const char* const name_expression) {
  if (prog->source.entry.empty()) prog->source.entry = name_expression;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram prog, int numOptions, const char* const* options) {
  sim::CubinHeader header;
  bool keeps_stack_limit = false;
  for (const std::string_view option : std::span(options, static_cast<std::size_t>(numOptions))) {
    constexpr std::string_view target = "--gpu-architecture=sm_";
    if (option.starts_with(target)) header.architecture = std::atoi(option.data() + target.size());
    keeps_stack_limit |= option == "--modify-stack-limit=false";
  }
  {
    const sim::Lock lock(sim::machine().mutex);
    ++sim::machine().calls["nvrtcCompileProgram"];
    if (!keeps_stack_limit) sim::machine().violations.emplace_back("NVRTC changed the stack limit");
  }
  try {
    const backend::Image image = compile_once(prog->source);
    for (const auto kind : image.kinds) prog->kinds += fmt::format("Lc{}E", static_cast<int>(kind));
    header.code_bytes = image.code.size();
    // A virtual architecture gives no machine code.
    if (header.architecture == 0) return NVRTC_SUCCESS;
    prog->cubin.assign(reinterpret_cast<const char*>(&header), sizeof header).append(image.code);
    return NVRTC_SUCCESS;
  } catch (const peerlane::Error& error) {
    const std::string_view message = error.what();
    prog->log = error.code() == peerlane::Errc::not_found ? "__nv_name_map(2): error: undefined"
                                                          : message.substr(message.find('\n') + 1);
    return NVRTC_ERROR_COMPILATION;
  }
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram prog, size_t* logSizeRet) {
  return give(prog->log.size() + 1, logSizeRet);
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram prog, char* log) { return give(prog->log + '\0', log); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram prog, size_t* cubinSizeRet) {
  return give(prog->cubin.size(), cubinSizeRet);
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram prog, char* cubin) { return give(prog->cubin, cubin); }

nvrtcResult nvrtcGetLoweredName(nvrtcProgram prog, const char* const name_expression,
                                const char** lowered_name) {
  return give((name_expression == prog->source.entry ? prog->source.entry : prog->kinds).c_str(),
              lowered_name);
}

// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)
