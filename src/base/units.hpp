// Sizes and times as people write them.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string_view>

namespace peerlane {

/// `4096`, `4K`, `1.5 GiB` or `4gb`, in powers of 1024: whole bytes, up to 1024T.
std::optional<std::uint64_t> parse_size(std::string_view text);

/// `250ms`, `30s`, `1.5 min` or `2h`, up to a year. The unit is needed.
std::optional<std::chrono::nanoseconds> parse_time(std::string_view text);

}  // namespace peerlane
