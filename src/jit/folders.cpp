#include "jit/folders.hpp"

#include <algorithm>

namespace peerlane::jit {

namespace fs = std::filesystem;

fs::path real_path(const fs::path& path) {
  std::error_code ignored;
  return fs::weakly_canonical(fs::absolute(path, ignored), ignored);
}

Folders::Folders(const std::vector<std::string>& folders) {
  for (const std::string& folder : folders) {
    if (!folder.empty()) prefixes_.push_back(fs::path(folder) / "");
  }
}

bool Folders::contain(const fs::path& path) const {
  const std::string text = path / "";
  return std::ranges::any_of(prefixes_,
                             [&](const std::string& prefix) { return text.starts_with(prefix); });
}

}  // namespace peerlane::jit
