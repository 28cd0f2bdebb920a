#include "tools/bench/sizes.hpp"

#include <array>
#include <cctype>
#include <charconv>

#include "base/failure.hpp"

namespace peerlane::bench {
namespace {

constexpr std::array<std::string_view, 5> units{"B", "KiB", "MiB", "GiB", "TiB"};

std::uint64_t parse_size(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  std::uint64_t count = 0;
  const auto [rest, status] = std::from_chars(text.begin(), text.end(), count);
  std::string unit;
  for (const char letter : std::string_view(rest, text.end())) {
    if (letter != ' ') unit += static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  }
  for (std::size_t power = 0; status == std::errc{} && power < units.size(); ++power) {
    const std::string letter(1, units[power][0]);
    const bool named = unit == letter ||
                       (power == 0 ? unit.empty() : unit == letter + "B" || unit == letter + "IB");
    if (named && count > 0 && count <= (std::uint64_t{1} << 50 >> 10 * power))
      return count << 10 * power;
  }
  raise(Errc::invalid_argument, "{} is not a size from 1 to 1024T; write sizes like 4K,1M or 4K:1G",
        quote(text));
}

}  // namespace

std::vector<std::uint64_t> parse_sizes(std::string_view text) {
  std::vector<std::uint64_t> sizes;
  for (std::size_t start = 0; start <= text.size();) {
    const std::string_view item = text.substr(start, text.find(',', start) - start);
    start += item.size() + 1;
    const std::size_t colon = item.find(':');
    const std::uint64_t first = parse_size(item.substr(0, colon));
    const std::uint64_t last =
        colon == std::string_view::npos ? first : parse_size(item.substr(colon + 1));
    if (last < first)
      raise(Errc::invalid_argument, "the range {} runs backwards; put the smaller size first",
            quote(item));
    for (std::uint64_t size = first; size < last; size *= 4) sizes.push_back(size);
    sizes.push_back(last);
  }
  return sizes;
}

std::string format_size(std::uint64_t bytes) {
  std::size_t power = 0;
  for (; bytes != 0 && bytes % 1024 == 0 && power + 1 < units.size(); ++power) bytes /= 1024;
  return fmt::format("{} {}", bytes, units[power]);
}

}  // namespace peerlane::bench
