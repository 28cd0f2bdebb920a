#include "base/units.hpp"

#include <cctype>
#include <charconv>
#include <cmath>
#include <map>
#include <string>

namespace peerlane {
namespace {

using Units = std::map<std::string, double, std::less<>>;

std::optional<double> parse_amount(std::string_view text, const Units& units, double max) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  if (text.empty() || std::isdigit(static_cast<unsigned char>(text[0])) == 0) return {};
  double count = 0;
  const auto [rest, status] =
      std::from_chars(text.begin(), text.end(), count, std::chars_format::fixed);
  std::string unit;
  for (const char letter : std::string_view(rest, text.end())) {
    if (letter != ' ') unit += static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  const auto found = units.find(unit);
  if (status != std::errc{} || found == units.end() || count * found->second > max) return {};
  return count * found->second;
}

}  // namespace

std::optional<std::uint64_t> parse_size(std::string_view text) {
  Units units{{"", 1}, {"b", 1}};
  for (double scale = 1; const std::string letter : {"k", "m", "g", "t"}) {
    scale *= 1024;
    units.insert(
        {{letter, scale}, {letter + "b", scale}, {letter + "i", scale}, {letter + "ib", scale}});
  }
  const std::optional<double> bytes = parse_amount(text, units, 0x1p50);
  if (!bytes || *bytes != std::floor(*bytes)) return {};
  return static_cast<std::uint64_t>(*bytes);
}

std::optional<std::chrono::nanoseconds> parse_time(std::string_view text) {
  const Units units{{"ms", 1e6}, {"s", 1e9},    {"sec", 1e9},
                    {"m", 60e9}, {"min", 60e9}, {"h", 3600e9}};
  const std::optional<double> count = parse_amount(text, units, 365 * 24 * 3600e9);
  if (!count) return {};
  return std::chrono::nanoseconds(std::llround(*count));
}

}  // namespace peerlane
