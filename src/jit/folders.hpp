#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace peerlane::jit {

/// Where the system would look for `path`, which need not exist; empty if that cannot be told.
std::filesystem::path real_path(const std::filesystem::path& path);

/// Some folders, and all that lies under them.
class Folders {
 public:
  /// They are real paths.
  explicit Folders(const std::vector<std::string>& folders);

  /// `path` is absolute, and has no `..` in it. Its links are not followed.
  [[nodiscard]] bool contain(const std::filesystem::path& path) const;

 private:
  std::vector<std::string> prefixes_;
};

}  // namespace peerlane::jit
