// The example's files. Each failure throws, naming the file and the reason.
#pragma once

#include <cstddef>
#include <cstdio>
#include <memory>
#include <span>
#include <string>

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

class Input {
 public:
  explicit Input(std::string path);

  /// Fills `room`, or at the end of the file a part of it, and returns that.
  std::span<std::byte> read(std::span<std::byte> room);
  std::string read_all();

 private:
  std::string path_;
  std::unique_ptr<std::FILE, CloseFile> file_;
};

/// Takes the place of `path` only on `commit`, so a failure loses nothing, and the output may be
/// the input. A pipe or a device is written directly.
class Output {
 public:
  explicit Output(const std::string& path);
  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;
  ~Output();

  void write(std::span<const std::byte> bytes);
  void commit();

 private:
  std::string path_;
  std::string partial_;
  std::unique_ptr<std::FILE, CloseFile> file_;
};
