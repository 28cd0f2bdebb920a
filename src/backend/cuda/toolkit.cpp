#include "backend/cuda/toolkit.hpp"

#include <fmt/core.h>
#include <glob.h>

#include <filesystem>
#include <span>

#include "base/environment.hpp"

namespace peerlane::backend::cuda {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<std::string>;

/// Appends what `pattern` matches below the literal `parent`.
void append_matches(Paths& found, const std::string& parent, std::string_view pattern) {
  if (parent.empty()) return;
  std::string full;
  for (const char letter : parent) {
    if (std::string_view("*?[\\").find(letter) != std::string_view::npos) full += '\\';
    full += letter;
  }
  glob_t matches{};
  if (glob(full.append(pattern).c_str(), 0, nullptr, &matches) == 0) {
    found.insert(found.end(), matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
  }
  globfree(&matches);
}

/// Directories with a `lib` or an `include` in them.
Paths roots() {
  Paths found;
  for (const std::string& root :
       {environment("CUDA_PATH"), environment("CUDA_HOME"), environment("CONDA_PREFIX")}) {
    append_matches(found, root, "");
    append_matches(found, root, "/targets/*");
  }
  for (const char* root : {"/usr/local/cuda", "/opt/cuda"}) append_matches(found, root, "");
  for (const std::string& packages : path_list("PYTHONPATH"))
    append_matches(found, packages, "/nvidia/cu*");
  Paths prefixes = {environment("VIRTUAL_ENV"), environment("CONDA_PREFIX"),
                    environment("HOME") + "/.local"};
  for (const std::string& programs : path_list("PATH")) prefixes.push_back(programs + "/..");
  for (const std::string& prefix : prefixes)
    append_matches(found, prefix, "/lib/python3*/*-packages/nvidia/cu*");
  return found;
}

std::string first_with(const Paths& roots, std::initializer_list<const char*> below,
                       const char* header) {
  for (const std::string& root : roots) {
    for (const char* directory : below) {
      std::error_code ignored;
      if (fs::exists(fs::path(root) / directory / header, ignored))
        return fs::weakly_canonical(fs::path(root) / directory, ignored);
    }
  }
  return {};
}

}  // namespace

Paths nvrtc_candidates(int driver_version) {
  if (const std::string chosen = environment("PEERLANE_NVRTC"); !chosen.empty()) return {chosen};
  std::vector<int> majors;
  for (int major = driver_version / 1000; major >= 12; --major) majors.push_back(major);
  majors.push_back(driver_version / 1000 + 1);  // Only so that the error can name it.
  const Paths places = roots();
  Paths paths;
  for (const int major : majors) {
    const std::string name = fmt::format("libnvrtc.so.{}", major);
    paths.push_back(name);
    for (const std::string& root : places) append_matches(paths, root, "/lib*/" + name);
  }
  return paths;
}

Paths header_directories(const std::string& library) {
  const fs::path own = fs::path(library).parent_path().parent_path();
  Paths places = {own, own.parent_path() / "cuda_runtime", own.parent_path() / "cuda_cccl"};
  const auto find = [&] {
    return Paths{first_with(places, {"include"}, "cuda_fp16.h"),
                 first_with(places, {"include/cccl", "include"}, "cuda/std/cstdint")};
  };
  Paths found = find();
  if (found[0].empty() || found[1].empty()) {
    const Paths others = roots();
    places.insert(places.end(), others.begin(), others.end());
    places.emplace_back("/usr");
    found = find();
  }
  if (found[0] == found[1]) found.pop_back();
  std::erase(found, "");
  return found;
}

}  // namespace peerlane::backend::cuda
