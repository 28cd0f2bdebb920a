// An NVRTC that compiles for the host, and remembers what it has compiled.
#include <fmt/format.h>
#include <nvrtc.h>

#include <array>
#include <cstring>
#include <sstream>

#include "backend/host/compiler.hpp"
#include "backend/source_text.hpp"
#include "tests/support/sim/cubin.hpp"
#include "tests/support/sim/machine.hpp"

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): NVRTC's names

struct _nvrtcProgram {
  peerlane::backend::Unit unit;
  std::vector<std::string> expressions;  ///< For each entry, its address and then its kinds.
  std::map<std::string, std::string> lowered;
  std::string log;
  std::string code;
  bool is_ptx = false;
};

namespace {

namespace backend = peerlane::backend;

constexpr std::array architectures{80, 89, 90, 100};

backend::Image compile_once(const backend::Unit& unit) {
  static std::mutex mutex;
  static std::map<std::string, backend::Image> images;
  const std::lock_guard lock(mutex);
  const std::string key = fmt::format("{}\n{}", fmt::join(unit.entries, "\n"),
                                      backend::numbered_source(unit, unit.source.source));
  if (!images.contains(key) || key.find("include") != std::string::npos ||
      !unit.source.include_paths.empty()) {
    backend::Image image = backend::host::compile(unit);
    const backend::host::HostModule module(image);
    for (std::size_t i = 0; i < image.entries.size(); ++i) {
      std::u32string& kinds = image.entries[i].kinds.emplace();
      for (const auto& one : module.functions[i]->parameters)
        kinds += static_cast<char32_t>(one.type);
    }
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
  const sim::Lock lock(sim::machine().mutex);
  const int version = CUDA_VERSION + sim::machine().config.nvrtc_lead;
  *major = version / 1000;
  return give(version % 1000 / 10, minor);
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
                               int numHeaders, const char* const* headers,
                               const char* const* includeNames) {
  // The host compiler brings its own prelude.
  const std::string_view text = src;
  *prog = new _nvrtcProgram;
  peerlane::KernelSource& source = (*prog)->unit.source;
  std::istringstream lines{
      std::string(text.substr(text.find('\n', text.find("__peerlane_kinds;")) + 1))};
  for (std::string line; std::getline(lines, line) && !line.starts_with("#line ");) {
    if (line.starts_with("#undef ")) {
      (*prog)->unit.undefined.push_back(line.substr(7));
      continue;
    }
    const std::size_t gap = line.find(' ', 8);
    source.defines[line.substr(8, gap - 8)] = line.substr(gap + 1);
  }
  std::getline(lines, source.source, '\0');
  source.name = name;
  for (int i = 0; i < numHeaders; ++i) source.headers[includeNames[i]] = headers[i];
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* prog) {
  delete std::exchange(*prog, nullptr);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcAddNameExpression(nvrtcProgram prog, const char* const name_expression) {
  // The host compiler takes the address itself.
  if (prog->expressions.size() % 2 == 0)
    prog->unit.entries.push_back(fmt::format("*{}", name_expression));
  prog->expressions.emplace_back(name_expression);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram prog, int numOptions, const char* const* options) {
  sim::CubinHeader header;
  bool keeps_stack_limit = false;
  for (const std::string_view option : std::span(options, static_cast<std::size_t>(numOptions))) {
    const std::string_view value = option.substr(option.find('=') + 1);
    if (option.starts_with("--gpu-architecture=")) {
      header.architecture = std::atoi(value.data() + value.find('_') + 1);
      prog->is_ptx = value.starts_with("compute_");
    }
    // The Toolkit's headers are not for the host compiler.
    if (option.starts_with("--include-path=") && value.find("cuda") == std::string_view::npos)
      prog->unit.source.include_paths.emplace_back(value);
    keeps_stack_limit |= option == "--modify-stack-limit=false";
  }
  {
    const sim::Lock lock(sim::machine().mutex);
    ++sim::machine().calls["nvrtcCompileProgram"];
    if (!keeps_stack_limit) sim::machine().violations.emplace_back("NVRTC changed the stack limit");
  }
  try {
    const backend::Image image = compile_once(prog->unit);
    for (std::size_t i = 0; i < image.entries.size(); ++i) {
      prog->lowered[prog->expressions[2 * i]] = image.entries[i].symbol;
      std::string& mangled = prog->lowered[prog->expressions[2 * i + 1]];
      for (const std::uint32_t type : image.entries[i].kinds.value_or(U""))
        mangled += fmt::format("Lj{}E", type);
    }
    header.code_bytes = image.code.size();
    prog->code.assign(reinterpret_cast<const char*>(&header), sizeof header).append(image.code);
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
// A virtual architecture gives no machine code.
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram prog, size_t* cubinSizeRet) {
  return give(prog->is_ptx ? 0 : prog->code.size(), cubinSizeRet);
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram prog, char* cubin) {
  return give(prog->is_ptx ? "" : prog->code, cubin);
}
nvrtcResult nvrtcGetPTXSize(nvrtcProgram prog, size_t* ptxSizeRet) {
  return give(prog->code.size(), ptxSizeRet);
}
nvrtcResult nvrtcGetPTX(nvrtcProgram prog, char* ptx) {
  const sim::Lock lock(sim::machine().mutex);
  if (sim::machine().config.nvrtc_lead > 0)
    sim::machine().violations.emplace_back("PTX that is too new for the driver");
  return give(prog->code, ptx);
}

nvrtcResult nvrtcGetLoweredName(nvrtcProgram prog, const char* const name_expression,
                                const char** lowered_name) {
  return give(prog->lowered.at(name_expression).c_str(), lowered_name);
}

// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)
