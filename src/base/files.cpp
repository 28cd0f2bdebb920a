#include "base/files.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <system_error>

#include "base/environment.hpp"
#include "base/failure.hpp"

namespace peerlane {
namespace {

struct Close {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, Close>;

[[noreturn]] void raise_errno(const char* action, const std::string& path) {
  const int error = errno;
  raise(error == ENOENT ? Errc::not_found : Errc::unavailable, "cannot {} {}: {}", action,
        quote(path), std::generic_category().message(error));
}

File open_to_read(const std::string& path) {
  File file(std::fopen(path.c_str(), "rbe"));
  if (!file) raise_errno("open", path);
  return file;
}

std::string read_all(const File& file, const std::string& path) {
  std::string contents;
  std::array<char, 65536> block{};
  while (const std::size_t count = std::fread(block.data(), 1, block.size(), file.get())) {
    contents.append(block.data(), count);
  }
  if (std::ferror(file.get()) != 0) raise_errno("read", path);
  return contents;
}

}  // namespace

std::string read_file(const std::string& path) { return read_all(open_to_read(path), path); }

std::string read_trusted_file(const std::string& path) {
  const File file = open_to_read(path);
  struct stat status {};
  if (fstat(fileno(file.get()), &status) != 0) raise_errno("read", path);
  if ((status.st_uid != geteuid() && status.st_uid != 0) ||
      (status.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    raise(Errc::unavailable, "another user can have written {}", quote(path));
  }
  return read_all(file, path);
}

void write_file(const std::string& path, std::string_view contents) {
  File file(std::fopen(path.c_str(), "wbe"));
  if (!file || std::fwrite(contents.data(), 1, contents.size(), file.get()) != contents.size() ||
      std::fclose(file.release()) != 0) {
    raise_errno("write", path);
  }
}

std::string file_identity(const std::string& path) {
  std::error_code ignored;
  const std::filesystem::path real = std::filesystem::canonical(path, ignored);
  if (real.empty()) return "-";
  return fmt::format("{} ({} bytes, {})", real.string(), std::filesystem::file_size(real, ignored),
                     std::filesystem::last_write_time(real, ignored).time_since_epoch().count());
}

ScratchDirectory::ScratchDirectory() {
  const std::string parent = environment("TMPDIR", "/tmp");
  path_ = parent + "/peerlane-XXXXXX";
  if (mkdtemp(path_.data()) == nullptr) {
    raise(Errc::unavailable, "cannot make a directory in {}: {}; set TMPDIR to a writable one",
          quote(parent), std::generic_category().message(errno));
  }
}

ScratchDirectory::~ScratchDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace peerlane
