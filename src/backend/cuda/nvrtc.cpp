#include "backend/cuda/nvrtc.hpp"

#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <filesystem>

#include "backend/cuda/symbols.hpp"
#include "backend/source_text.hpp"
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
    nvrtcVersion(&major, &minor);

    Dl_info loaded{};
    dladdr(reinterpret_cast<void*>(nvrtcVersion), &loaded);
    const fs::path directory = fs::path(loaded.dli_fname).parent_path();
    headers = directory / ".." / "include";
    // NVRTC opens this by name, which works outside the loader's path only if it is open already.
    attempt([&] {
      SharedLibrary(directory / fmt::format("libnvrtc-builtins.so.{}.{}", major, minor)).pin();
    });
  }

  void check(nvrtcResult result) const {
    if (result == NVRTC_SUCCESS) return;
    raise(result == NVRTC_ERROR_OUT_OF_MEMORY ? Errc::out_of_memory : Errc::unavailable,
          "NVRTC {}.{} failed with {}; check the CUDA Toolkit's installation", major, minor,
          nvrtcGetErrorString(result));
  }

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define PEERLANE_DECLARE(name) decltype(&::name) name = nullptr;
  PEERLANE_NVRTC_SYMBOLS(PEERLANE_DECLARE)
#undef PEERLANE_DECLARE
  int major = 0;
  int minor = 0;
  fs::path headers;
};

/// Machine code loads on any driver of its own major version or later, so those come first.
std::vector<std::string> candidates(int driver_version) {
  if (const char* chosen = std::getenv("PEERLANE_NVRTC"); chosen != nullptr && *chosen != '\0') {
    return {chosen};
  }
  std::vector<std::string> directories = {""};
  for (const char* variable : {"CUDA_PATH", "CUDA_HOME"}) {
    if (const char* root = std::getenv(variable))
      directories.push_back(fmt::format("{}/lib64/", root));
  }
  directories.emplace_back("/usr/local/cuda/lib64/");
  std::vector<std::string> paths;
  for (int major = driver_version / 1000; major >= 12; --major) {
    for (const std::string& directory : directories) {
      paths.push_back(fmt::format("{}libnvrtc.so.{}", directory, major));
    }
  }
  return paths;
}

Nvrtc load(int driver_version) {
  Failure first;
  for (const std::string& path : candidates(driver_version)) {
    try {
      return Nvrtc(path);
    } catch (const Error&) {
      if (!first) first = current_failure();
    }
  }
  raise(Errc::unavailable,
        "NVRTC was not found ({}); install the CUDA {} Toolkit and set CUDA_PATH, or name the "
        "library in PEERLANE_NVRTC",
        first->what(), driver_version / 1000);
}

void check_supported(const Nvrtc& api, const std::string& architecture) {
  int count = 0;
  api.check(api.nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(static_cast<std::size_t>(count));
  api.check(api.nvrtcGetSupportedArchs(known.data()));
  const auto is_it = [&](int number) { return fmt::format("sm_{}", number) == architecture; };
  if (std::none_of(known.begin(), known.end(), is_it)) {
    raise(Errc::unavailable, "NVRTC {}.{} cannot compile for {}; install a CUDA Toolkit that can",
          api.major, api.minor, architecture);
  }
}

/// The letters of a mangled `Kinds<...>`, each of which reads `Lc<number>E`.
std::vector<detail::Kind> parse_kinds(std::string_view mangled) {
  std::vector<detail::Kind> kinds;
  for (auto at = mangled.find("Lc"); at != std::string_view::npos;
       at = mangled.find("Lc", at + 2)) {
    int letter = 0;
    std::from_chars(mangled.data() + at + 2, mangled.data() + mangled.size(), letter);
    kinds.push_back(static_cast<detail::Kind>(letter));
  }
  return kinds;
}

}  // namespace

Image compile(const KernelSource& source, const std::string& architecture, int driver_version) {
  static const Nvrtc api = load(driver_version);
  check_supported(api, architecture);

  // The driver tells a parameter's size but not its type. A variable's mangled name can.
  const std::string text = fmt::format("{}template <class> __device__ char __peerlane_kinds;\n{}",
                                       kinds_prelude, numbered_source(source, source.source));
  const std::string kinds =
      fmt::format("&__peerlane_kinds<decltype(__peerlane::kinds({}))>", source.entry);

  nvrtcProgram program = nullptr;
  api.check(api.nvrtcCreateProgram(&program, text.c_str(), file_name(source).c_str(), 0, nullptr,
                                   nullptr));
  const std::unique_ptr<nvrtcProgram, decltype(api.nvrtcDestroyProgram)> destroy(
      &program, api.nvrtcDestroyProgram);
  api.check(api.nvrtcAddNameExpression(program, source.entry.c_str()));
  api.check(api.nvrtcAddNameExpression(program, kinds.c_str()));

  const std::string target = "--gpu-architecture=" + architecture;
  const std::string headers = "--include-path=" + api.headers.string();
  // By default it would change the whole process's stack limit.
  const std::array options{target.c_str(), headers.c_str(), "--std=c++20",
                           "--modify-stack-limit=false"};
  const nvrtcResult result = api.nvrtcCompileProgram(program, options.size(), options.data());
  if (result == NVRTC_ERROR_COMPILATION) {
    std::size_t size = 0;
    api.check(api.nvrtcGetProgramLogSize(program, &size));
    std::vector<char> log(size + 1);
    api.check(api.nvrtcGetProgramLog(program, log.data()));
    raise_compile_error(source, architecture, log.data(), "__nv_name_map", "fix the errors below");
  }
  api.check(result);

  Image image;
  const char* lowered = nullptr;
  api.check(api.nvrtcGetLoweredName(program, source.entry.c_str(), &lowered));
  image.symbol = lowered;
  api.check(api.nvrtcGetLoweredName(program, kinds.c_str(), &lowered));
  image.kinds = parse_kinds(lowered);
  std::size_t size = 0;
  api.check(api.nvrtcGetCUBINSize(program, &size));
  image.code.resize(size);
  api.check(api.nvrtcGetCUBIN(program, image.code.data()));
  return image;
}

}  // namespace peerlane::backend::cuda
