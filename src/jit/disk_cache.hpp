#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "backend/code.hpp"

namespace peerlane::jit {

/// Compiled images, a file each, shared by any number of threads and processes without a lock.
/// docs/kernels.md has the format. Nothing here throws: trouble is a miss, and one warning.
class DiskCache {
 public:
  /// An empty `directory`, or a limit of 0, turns it off.
  DiskCache(std::string directory, std::uint64_t limit_bytes);

  /// PEERLANE_CACHE_DIR, else `peerlane` in the user's cache directory.
  static std::string default_directory();

  std::optional<backend::Image> find(const std::string& key);
  void store(const std::string& key, const backend::Image& image);

 private:
  [[nodiscard]] std::string path_of(const std::string& key) const;
  void evict() const;
  void complain(const char* what);

  std::string directory_;
  std::uint64_t limit_bytes_;
  std::atomic_flag complained_;
};

}  // namespace peerlane::jit
