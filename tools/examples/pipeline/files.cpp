#include "files.hpp"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <system_error>
#include <utility>

namespace fs = std::filesystem;

namespace {

[[noreturn]] void fail(const char* action, const std::string& path) {
  const int error = errno;
  throw std::system_error(error, std::generic_category(),
                          std::string("cannot ") + action + " " + path);
}

}  // namespace

Input::Input(std::string path) : path_(std::move(path)), file_(std::fopen(path_.c_str(), "rbe")) {
  if (!file_) fail("open", path_);
}

std::span<std::byte> Input::read(std::span<std::byte> room) {
  const std::size_t count = std::fread(room.data(), 1, room.size(), file_.get());
  if (std::ferror(file_.get()) != 0) fail("read", path_);
  return room.first(count);
}

std::string Input::read_all() {
  std::string text;
  std::array<char, 4096> room{};
  while (const std::size_t count = read(std::as_writable_bytes(std::span(room))).size()) {
    text.append(room.data(), count);
  }
  return text;
}

Output::Output(const std::string& path) : path_(path) {
  const fs::file_status existing = fs::status(path);
  if (fs::exists(existing) && !fs::is_regular_file(existing)) {
    file_.reset(std::fopen(path.c_str(), "wbe"));
  } else {
    path_ = fs::weakly_canonical(path);  // A symbolic link stays one.
    partial_ = path_ + ".partial-" + std::to_string(getpid());
    file_.reset(std::fopen(partial_.c_str(), "wbex"));
    if (file_ && fs::exists(existing)) fs::permissions(partial_, existing.permissions());
  }
  if (!file_) fail("create", path);
}

Output::~Output() {
  if (!partial_.empty()) std::remove(partial_.c_str());
}

void Output::write(std::span<const std::byte> bytes) {
  if (std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) fail("write", path_);
}

void Output::commit() {
  if (std::fclose(file_.release()) != 0) fail("write", path_);
  if (!partial_.empty() && std::rename(partial_.c_str(), path_.c_str()) != 0)
    fail("replace", path_);
  partial_.clear();
}
