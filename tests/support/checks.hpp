// Assertions and data that the test suites share.
#pragma once

#include <doctest/doctest.h>
#include <peerlane/peerlane.hpp>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <ostream>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace pl = peerlane;
using namespace std::chrono_literals;

namespace peerlane {
doctest::String toString(Errc code);    // NOLINT(readability-identifier-naming): doctest's name
doctest::String toString(Mover mover);  // NOLINT(readability-identifier-naming)
doctest::String toString(Route route);  // NOLINT(readability-identifier-naming)
}  // namespace peerlane

namespace test {

inline constexpr std::uint64_t kib = 1024;
inline constexpr std::uint64_t mib = 1024 * kib;

/// Long enough that only a hang lasts longer.
inline constexpr auto test_timeout = 20s;
/// How long a test watches for something that must not happen.
inline constexpr auto a_while = 30ms;

/// `full`, or a tenth of it under a sanitizer.
int scaled(int full);

using Data = std::vector<std::byte>;

/// Bytes that differ from place to place and from seed to seed.
Data noise(std::uint64_t size, std::uint64_t seed);
Data repeated(std::uint64_t size, std::uint8_t value);

/// A new buffer that is being filled with `data`.
pl::Buffer upload(const pl::Device& device, std::span<const std::byte> data);
template <class T>
pl::Buffer upload(const pl::Device& device, const std::vector<T>& values) {
  return upload(device, std::as_bytes(std::span(values)));
}

template <class T = std::byte>
std::vector<T> download(const pl::Buffer& buffer) {
  const pl::Bytes bytes = buffer.device().read(buffer).get();
  return {bytes.as<T>().begin(), bytes.as<T>().end()};
}

bool equal(const pl::Bytes& bytes, std::span<const std::byte> expected);
bool holds(const pl::Buffer& buffer, std::span<const std::byte> expected);

/// Empty if `action` throws an `Error` of that code whose message has all the `words`; else what
/// happened instead.
std::string mismatch(const std::function<void()>& action, pl::Errc code,
                     std::initializer_list<std::string_view> words = {});

/// Polls until `condition` holds; false if it never does.
bool eventually(const std::function<bool()>& condition);

/// What `action` writes to standard error.
std::string stderr_of(const std::function<void()>& action);

/// This process's mappings of peerlane's shared memory, whose label starts so.
std::size_t count_shared(std::string_view label);

/// The entries of a folder under /proc/self.
std::size_t count_own(const char* folder);

/// Sets an environment variable for the object's life.
class Setting {
 public:
  Setting(const char* name, const char* value);
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;
  ~Setting();

 private:
  const char* name_;
  std::optional<std::string> before_;
};

}  // namespace test

/// CHECK_FAILS(expression, code, "words"...): it throws that `Errc`, with those words.
#define CHECK_FAILS(expression, code, ...) \
  CHECK(test::mismatch([&] { (void)(expression); }, pl::Errc::code, {__VA_ARGS__}) == "")
