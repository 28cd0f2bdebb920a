#pragma once

#include <string>
#include <string_view>

namespace peerlane {

/// Throws `not_found` or `unavailable`, naming the file and the system's reason.
std::string read_file(const std::string& path);
/// The same, of a file that only this user or root can have written; any other is `unavailable`.
std::string read_trusted_file(const std::string& path);
void write_file(const std::string& path, std::string_view contents);

/// Its real path, size and time of change: what tells one installed program from another.
std::string file_identity(const std::string& path);

/// A private directory under TMPDIR, removed with all it holds.
class ScratchDirectory {
 public:
  ScratchDirectory();
  ScratchDirectory(const ScratchDirectory&) = delete;
  ScratchDirectory& operator=(const ScratchDirectory&) = delete;
  ~ScratchDirectory();

  [[nodiscard]] std::string path(std::string_view name) const {
    return path_ + "/" + std::string(name);
  }

 private:
  std::string path_;
};

}  // namespace peerlane
