#define DOCTEST_CONFIG_IMPLEMENT
#include "tests/support/checks.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "base/files.hpp"

namespace peerlane {
doctest::String toString(Errc code) { return std::string(to_string(code)).c_str(); }
doctest::String toString(Route route) { return std::string(to_string(route)).c_str(); }
doctest::String toString(Mover mover) { return std::string(to_string(mover)).c_str(); }
}  // namespace peerlane

namespace test {
namespace {

// Tests never use the user's kernel cache: they have one in the build tree.
[[maybe_unused]] const int cache_is_set = setenv("PEERLANE_CACHE_DIR", PEERLANE_TEST_CACHE, 0);

}  // namespace

int scaled(int full) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  return std::max(full / 10, 1);
#else
  return full;
#endif
}

Data noise(std::uint64_t size, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Data data(size);
  for (std::uint64_t at = 0; at < size; at += 8) {
    const std::uint64_t word = random();
    std::memcpy(&data[at], &word, std::min<std::uint64_t>(8, size - at));
  }
  return data;
}

Data repeated(std::uint64_t size, std::uint8_t value) {
  Data data(size, std::byte{value});
  return data;
}

pl::Buffer upload(const pl::Device& device, std::span<const std::byte> data) {
  return device.allocate(data);
}

bool equal(const pl::Bytes& bytes, std::span<const std::byte> expected) {
  return bytes.size() == expected.size() &&
         (bytes.empty() || std::memcmp(bytes.data(), expected.data(), bytes.size()) == 0);
}

bool holds(const pl::Buffer& buffer, std::span<const std::byte> expected) {
  return equal(buffer.device().read(buffer).get(), expected);
}

std::string mismatch(const std::function<void()>& action, pl::Errc code,
                     std::initializer_list<std::string_view> words) {
  try {
    action();
  } catch (const pl::Error& error) {
    const std::string_view message = error.what();
    const auto is_there = [&](std::string_view word) {
      return message.find(word) != std::string_view::npos;
    };
    if (error.code() == code && std::all_of(words.begin(), words.end(), is_there)) return "";
    return std::string(to_string(error.code())) + ": " + error.what();
  }
  return "no error";
}

bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + test_timeout;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(200us);
  }
  return true;
}

std::string stderr_of(const std::function<void()>& action) {
  const pl::ScratchDirectory scratch;
  const int file = open(scratch.path("stderr").c_str(), O_WRONLY | O_CREAT, 0600);
  {
    const std::shared_ptr<void> restore(nullptr, [saved = dup(2)](void*) {
      dup2(saved, 2);
      close(saved);
    });
    dup2(file, 2);
    close(file);
    action();
  }
  return pl::read_file(scratch.path("stderr"));
}

std::size_t count_shared(std::string_view label) {
  std::ifstream maps("/proc/self/maps");
  std::size_t count = 0;
  for (std::string line; std::getline(maps, line);)
    count += line.find("memfd:" + std::string(label)) != std::string::npos ? 1U : 0U;
  return count;
}

std::size_t count_own(const char* folder) {
  const std::filesystem::directory_iterator entries(std::string("/proc/self/") + folder);
  return static_cast<std::size_t>(std::distance(begin(entries), end(entries)));
}

Setting::Setting(const char* name, const char* value) : name_(name) {
  if (const char* before = std::getenv(name)) before_ = before;
  setenv(name, value, 1);
}

Setting::~Setting() { before_ ? setenv(name_, before_->c_str(), 1) : unsetenv(name_); }

}  // namespace test
