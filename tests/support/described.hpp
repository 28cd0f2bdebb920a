// Halves that know their element types or their parts, as those of Python's arrays do.
#pragma once

#include "api/handles.hpp"
#include "tests/support/checks.hpp"

namespace test {

inline constexpr pl::Element float16{pl::Element::floating, 2};
inline constexpr pl::Element bfloat16{pl::Element::bfloat, 2};

struct Described {
  Described(pl::Buffer array, pl::Element element) : buffer(std::move(array)), manifest{element} {}
  /// A list.
  Described(const std::vector<pl::Buffer>& parts) : buffer(pl::concat(parts)) {
    std::vector<pl::Manifest::Item> items;
    items.reserve(parts.size());
    for (const pl::Buffer& part : parts)
      items.push_back({pl::detail::Handles::view(part).selection()});
    manifest = pl::Manifest::of(items, pl::Manifest::Form::list);
  }

  // NOLINTNEXTLINE(modernize-use-nodiscard): a future may be dropped
  pl::Transfer post(pl::Side side, std::uint64_t id,
                    const pl::TransferOptions& options = {}) const {
    return pl::detail::Handles::transfer(buffer.device(), side, id, buffer, &manifest, options);
  }

  pl::Buffer buffer;
  pl::Manifest manifest;
};

}  // namespace test
