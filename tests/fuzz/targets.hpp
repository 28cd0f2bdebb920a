// What the fuzzer feeds.
#pragma once

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace test::fuzz {

struct Target {
  /// Takes any bytes, and aborts if the product misbehaves. A seed must also be accepted to its
  /// end, so that a change of a format cannot leave the fuzzer at the first check unnoticed.
  void (*feed)(std::string_view input, bool is_seed);
  std::vector<std::string> seeds;
  std::vector<std::string> findings{};  ///< Inputs that once broke it.
};

Target text_target();
Target config_target();
Target cache_target();
Target layout_target();
Target frames_target();
Target requests_target();

inline void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "BROKEN: %s\n", what);
  std::abort();
}

/// Each byte of an input stands for a number, so that short inputs reach deep.
class Numbers {
 public:
  /// The byte that stands for 2 to that power, which is in `powers`.
  static constexpr int power(int exponent) {
    std::size_t index = 0;
    while (powers.at(index) != exponent) ++index;
    return 194 + 4 * static_cast<int>(index);
  }

  explicit Numbers(std::string_view input) : rest_(input) {}

  [[nodiscard]] bool empty() const { return rest_.empty(); }
  std::uint8_t byte() {
    return empty() ? 0 : static_cast<std::uint8_t>(std::exchange(rest_, rest_.substr(1))[0]);
  }
  /// Below 128, the byte itself; the others are tiny, or near a power of two.
  std::uint64_t number() {
    const std::uint64_t code = byte();
    if (code < 192) return code < 128 ? code : code % 4;
    return (std::uint64_t{2} << (powers[(code - 192) / 4] - 1)) + code % 4 - 2;
  }
  /// So many numbers, of 8 bytes each.
  std::string words(std::size_t count) {
    std::vector<std::uint64_t> all(count);
    for (std::uint64_t& each : all) each = number();
    return {reinterpret_cast<const char*>(all.data()), 8 * count};
  }

 private:
  static constexpr std::array powers{8, 10, 12, 16, 18, 20, 24, 31, 32, 40, 47, 48, 61, 62, 63, 64};

  std::string_view rest_;
};

inline std::string input_of(std::initializer_list<int> bytes) {
  std::string input;
  for (const int each : bytes) input += static_cast<char>(each);
  return input;
}

}  // namespace test::fuzz
