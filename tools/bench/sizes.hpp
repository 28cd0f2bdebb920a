#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace peerlane::bench {

/// A comma-separated list of sizes (`4K,1M`) and ranges (`4K:1G`, in steps of four, with both
/// ends). Units are powers of 1024. Throws `invalid_argument`.
std::vector<std::uint64_t> parse_sizes(std::string_view text);

/// In the largest unit that divides it: `4 KiB`, `1001 B`.
std::string format_size(std::uint64_t bytes);

}  // namespace peerlane::bench
