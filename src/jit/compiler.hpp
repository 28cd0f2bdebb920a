#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "backend/backend.hpp"
#include "jit/disk_cache.hpp"
#include "jit/includes.hpp"

namespace peerlane::jit {

/// Throws `invalid_argument` unless names are names and text is text: all are pasted into code or
/// options.
void check_unit(const backend::Unit& unit);
/// Throws `not_found` unless each is a directory.
void check_include_paths(const KernelSource& source);

/// All that decides what `context` compiles `unit` to; nothing if that cannot be foretold.
std::optional<std::string> key_of(const backend::Unit& unit, const Includes& includes,
                                  backend::Context& context);

/// A runtime's way to machine code: the disk cache, or else a compile. Thread-safe.
class Compiler {
 public:
  Compiler(std::string cache_directory, std::uint64_t cache_bytes, bool logs)
      : cache_(std::move(cache_directory), cache_bytes), logs_(logs) {}

  /// Throws `unauthorized` as `find_includes` does, even if the cache has the unit.
  backend::Image compile(backend::Unit unit, backend::Context& context);

  [[nodiscard]] std::uint64_t compiles() const noexcept { return compiles_; }
  [[nodiscard]] std::uint64_t cache_hits() const noexcept { return cache_hits_; }

 private:
  DiskCache cache_;
  bool logs_;
  std::atomic<std::uint64_t> compiles_{0};
  std::atomic<std::uint64_t> cache_hits_{0};
};

}  // namespace peerlane::jit
