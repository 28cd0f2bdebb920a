#pragma once

#include <string>

namespace peerlane {

/// A library opened with `dlopen`, and closed with this object.
class SharedLibrary {
 public:
  /// Throws `unavailable`, with the loader's reason.
  explicit SharedLibrary(const std::string& path);
  SharedLibrary(const SharedLibrary&) = delete;
  SharedLibrary& operator=(const SharedLibrary&) = delete;
  ~SharedLibrary();

  /// Throws `unavailable` if the symbol is missing.
  template <class Pointer>
  Pointer symbol(const char* name) const {
    return reinterpret_cast<Pointer>(find(name));
  }

  [[nodiscard]] void* handle() const noexcept { return handle_; }

  /// Keeps the library loaded until the process ends, for those that cannot be unloaded safely.
  void pin() noexcept { pinned_ = true; }

 private:
  [[nodiscard]] void* find(const char* name) const;

  std::string path_;
  void* handle_;
  bool pinned_ = false;
};

}  // namespace peerlane
