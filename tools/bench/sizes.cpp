#include "tools/bench/sizes.hpp"

#include <array>

#include "base/failure.hpp"
#include "base/units.hpp"

namespace peerlane::bench {
namespace {

constexpr std::array<std::string_view, 5> units{"B", "KiB", "MiB", "GiB", "TiB"};

std::uint64_t size_in(std::string_view text) {
  if (const std::optional<std::uint64_t> bytes = parse_size(text); bytes > 0U) return *bytes;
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
    const std::uint64_t first = size_in(item.substr(0, colon));
    const std::uint64_t last =
        colon == std::string_view::npos ? first : size_in(item.substr(colon + 1));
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
