#include "backend/cuda/nvrtc.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <nvrtc.h>

#include <algorithm>
#include <charconv>
#include <filesystem>

#include "backend/cuda/symbols.hpp"
#include "backend/cuda/toolkit.hpp"
#include "backend/source_text.hpp"
#include "base/checksum.hpp"
#include "base/failure.hpp"
#include "base/files.hpp"
#include "base/shared_library.hpp"

namespace peerlane::backend::cuda {
namespace {

namespace fs = std::filesystem;

struct Nvrtc {
  explicit Nvrtc(const std::string& path) {
    SharedLibrary library(path);
    library.pin();
#define PEERLANE_RESOLVE(name) name = library.symbol<decltype(name)>(#name);
    PEERLANE_NVRTC_SYMBOLS(PEERLANE_RESOLVE)
#undef PEERLANE_RESOLVE
    const auto [major, minor] = version();

    Dl_info loaded{};
    dladdr(reinterpret_cast<void*>(nvrtcVersion), &loaded);
    file = loaded.dli_fname;
    system_includes = header_directories(file);
    const fs::path directory = fs::path(file).parent_path();
    // NVRTC opens this by name, which works outside the loader's path only if it is open already.
    const std::string builtins =
        directory / fmt::format("libnvrtc-builtins.so.{}.{}", major, minor);
    attempt([&] { SharedLibrary(builtins).pin(); });
  }

  [[nodiscard]] std::pair<int, int> version() const {
    std::pair<int, int> found;
    nvrtcVersion(&found.first, &found.second);
    return found;
  }

  [[nodiscard]] std::string name() const {
    return fmt::format("NVRTC {}.{}", version().first, version().second);
  }

  void check(nvrtcResult result) const {
    if (result == NVRTC_SUCCESS) return;
    raise(result == NVRTC_ERROR_OUT_OF_MEMORY ? Errc::out_of_memory : Errc::unavailable,
          "{} failed with {}; check the CUDA Toolkit's installation", name(),
          nvrtcGetErrorString(result));
  }

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define PEERLANE_DECLARE(name) decltype(&::name) name = nullptr;
  PEERLANE_NVRTC_SYMBOLS(PEERLANE_DECLARE)
#undef PEERLANE_DECLARE
  std::string file;
  std::vector<std::string> system_includes;
};

Nvrtc load(int driver_version) {
  Failure first;
  for (const std::string& path : nvrtc_candidates(driver_version)) {
    try {
      return Nvrtc(path);
    } catch (const Error&) {
      if (!first) first = current_failure();
    }
  }
  raise(Errc::unavailable,
        "NVRTC was not found ({}); install the CUDA {} Toolkit and set CUDA_PATH, or the wheel "
        "nvidia-cuda-nvrtc, or name the "
        "library in PEERLANE_NVRTC",
        first->what(), driver_version / 1000);
}

const Nvrtc& nvrtc(int driver_version) {
  static const Nvrtc api = load(driver_version);
  if (api.version().first > driver_version / 1000) {
    raise(Errc::unavailable,
          "{} makes code that the driver, of CUDA {}.{}, cannot load; update the driver, or "
          "install the CUDA {} Toolkit",
          api.name(), driver_version / 1000, driver_version % 1000 / 10, driver_version / 1000);
  }
  return api;
}

std::string target_of(const Nvrtc& api, const KernelSource& source,
                      const std::string& architecture) {
  const std::string& named = source.target.empty() ? architecture : source.target;
  const std::size_t prefix = named.starts_with("sm_")        ? 3
                             : named.starts_with("compute_") ? 8
                                                             : named.size();
  int number = 0;
  const char* const end = named.data() + named.size();
  const auto [rest, status] = std::from_chars(named.data() + prefix, end, number);
  if (const std::string_view variant(rest, end);
      status != std::errc{} || (!variant.empty() && variant != "a" && variant != "f")) {
    raise(Errc::invalid_argument, "{} is not a target; give one like sm_80, sm_90a or compute_90",
          quote(named));
  }
  int count = 0;
  api.check(api.nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(static_cast<std::size_t>(count));
  api.check(api.nvrtcGetSupportedArchs(known.data()));
  if (std::find(known.begin(), known.end(), number) == known.end()) {
    raise(Errc::unavailable, "{} cannot compile for {}; install a CUDA Toolkit that can",
          api.name(), named);
  }
  // From Hopper on, each architecture has features of its own, behind the suffix.
  return source.target.empty() && number >= 90 ? named + "a" : named;
}

std::vector<std::string> options_for(const KernelSource& source, const std::string& target,
                                     const std::vector<std::string>& system) {
  // By default it would change the whole process's stack limit.
  std::vector<std::string> options{"--gpu-architecture=" + target, "--std=c++20",
                                   "--modify-stack-limit=false"};
  if (source.fast_math) options.emplace_back("--use_fast_math");
  if (source.line_info) options.emplace_back("--generate-line-info");
  for (const std::string& path : source.include_paths)
    options.push_back("--include-path=" + fs::absolute(path).string());
  for (const std::string& path : system) options.push_back("--include-path=" + path);
  return options;
}

/// The numbers of a mangled `Kinds<...>`, each of which reads `Lj<number>E`.
std::u32string parse_kinds(std::string_view mangled) {
  std::u32string kinds;
  for (auto at = mangled.find("Lj"); at != std::string_view::npos;
       at = mangled.find("Lj", at + 2)) {
    std::uint32_t type = 0;
    std::from_chars(mangled.data() + at + 2, mangled.data() + mangled.size(), type);
    kinds += static_cast<char32_t>(type);
  }
  return kinds;
}

/// The driver tells a parameter's size but not its type. A variable's mangled name can.
std::string kinds_expression(const std::string& entry) {
  return fmt::format("&__peerlane_kinds<decltype(__peerlane::kinds({}))>",
                     address_expression(entry));
}

std::string fetch(const Nvrtc& api, nvrtcProgram program, decltype(api.nvrtcGetPTXSize) get_size,
                  decltype(api.nvrtcGetPTX) get) {
  std::size_t size = 0;
  api.check(get_size(program, &size));
  std::string bytes(size, '\0');
  api.check(get(program, bytes.data()));
  return bytes;
}

}  // namespace

std::vector<std::string> system_includes(int driver_version) {
  return nvrtc(driver_version).system_includes;
}

std::string recipe(const KernelSource& source, const std::string& architecture,
                   int driver_version) {
  const Nvrtc& api = nvrtc(driver_version);
  std::string text = fmt::format("{} {}\nprelude {:016x}\n", api.name(), file_identity(api.file),
                                 checksum(prelude));
  const std::vector<std::string>& system = api.system_includes;
  // The Toolkit's headers change only together, and with these.
  for (const std::string& directory : system) {
    text += fmt::format("{} {}\n", file_identity(directory + "/cuda_fp16.h"),
                        file_identity(directory + "/cuda/std/__cccl/version.h"));
  }
  return fmt::format(
      "{}{}\n", text,
      fmt::join(options_for(source, target_of(api, source, architecture), system), " "));
}

Image compile(const Unit& unit, const std::string& architecture, int driver_version) {
  const Nvrtc& api = nvrtc(driver_version);
  const KernelSource& source = unit.source;
  const std::string target = target_of(api, source, architecture);
  const std::string text = fmt::format("{}template <class> __device__ char __peerlane_kinds;\n{}",
                                       prelude, numbered_source(unit, source.source));

  std::vector<const char*> header_names;
  std::vector<const char*> header_texts;
  for (const auto& [name, header] : source.headers) {
    header_names.push_back(name.c_str());
    header_texts.push_back(header.c_str());
  }
  nvrtcProgram program = nullptr;
  api.check(api.nvrtcCreateProgram(&program, text.c_str(), file_name(source).c_str(),
                                   static_cast<int>(header_names.size()), header_texts.data(),
                                   header_names.data()));
  const std::unique_ptr<nvrtcProgram, decltype(api.nvrtcDestroyProgram)> destroy(
      &program, api.nvrtcDestroyProgram);
  for (const std::string& entry : unit.entries) {
    api.check(api.nvrtcAddNameExpression(program, address_expression(entry).c_str()));
    api.check(api.nvrtcAddNameExpression(program, kinds_expression(entry).c_str()));
  }

  const std::vector<std::string> options = options_for(source, target, api.system_includes);
  std::vector<const char*> words(options.size());
  std::transform(options.begin(), options.end(), words.begin(),
                 [](const std::string& option) { return option.c_str(); });
  const nvrtcResult result =
      api.nvrtcCompileProgram(program, static_cast<int>(words.size()), words.data());
  if (result == NVRTC_ERROR_COMPILATION || result == NVRTC_ERROR_INVALID_OPTION) {
    std::string log = fetch(api, program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog);
    std::erase(log, '\0');
    const bool lacks_header = log.find("open source file") != std::string::npos;
    raise_compile_error(unit, target, log, "__nv_name_map",
                        lacks_header ? "for your own header set `.include_paths`; for CUDA's, "
                                       "install the Toolkit and set CUDA_PATH, or the "
                                       "wheels nvidia-cuda-runtime and nvidia-cuda-cccl; for the "
                                       "standard library use <cuda/std/...>"
                                     : "fix the errors below");
  }
  api.check(result);

  const auto lowered = [&](const std::string& expression) {
    const char* name = nullptr;
    api.check(api.nvrtcGetLoweredName(program, expression.c_str(), &name));
    return name;
  };
  Image image;
  for (const std::string& entry : unit.entries) {
    image.entries.push_back(
        {lowered(address_expression(entry)), parse_kinds(lowered(kinds_expression(entry)))});
  }
  image.code = target.starts_with("sm_")
                   ? fetch(api, program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)
                   : fetch(api, program, api.nvrtcGetPTXSize, api.nvrtcGetPTX);
  return image;
}

}  // namespace peerlane::backend::cuda
