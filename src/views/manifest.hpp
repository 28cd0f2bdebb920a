// What a half knows of its bytes beyond their count, and whether two halves agree on it. Pure.
#pragma once

#include <peerlane/detail/element.hpp>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/failure.hpp"
#include "views/selection.hpp"

namespace peerlane {

using detail::Element;

/// Whether bytes of one type may be read as the other. Unknown types and `uint8` match all, and a
/// difference of sign alone does not count.
bool matches(Element one, Element other) noexcept;
/// As NumPy and PyTorch spell it: `bfloat16`.
std::string name_of(Element element);

struct Manifest {
  /// One item of a list or a dict.
  struct Part {
    std::uint64_t bytes = 0;
    Element element{};
    /// The index of the first part that names the very same bytes: its own, unless it is tied.
    std::uint32_t first_alike = 0;
    std::string key{};
  };
  /// The first byte on the wire.
  enum class Form : char {
    array = 'a',
    list = 'l',
    dict = 'd',    ///< Its parts are in the order of their keys' bytes.
    joined = 'j',  ///< One buffer, whose parts only say where its type changes.
  };
  struct List {
    std::vector<Part> parts;
    Form form = Form::list;
  };
  /// A part as its caller has it.
  struct Item {
    Selection bytes;
    Element element{};
    std::string key{};
  };

  static constexpr std::uint32_t max_encoded_bytes = 16 << 20;

  /// Of `items`, one after another. Throws `resource_limit` past `max_encoded_bytes`.
  static Manifest of(std::span<const Item> items, Form form);
  /// From `encoded`, for a half of `total` bytes. Throws `invalid_argument` if it cannot be that.
  static Manifest decode(std::string_view text, std::uint64_t total);

  [[nodiscard]] bool is_known() const noexcept { return element.bytes != 0 || list; }
  /// Whether it is of a list or a dict.
  [[nodiscard]] bool has_parts() const noexcept { return list && list->form != Form::joined; }
  /// As docs/protocol.md has it; empty unless it `is_known`.
  [[nodiscard]] std::string encoded() const;
  /// For a message: ` in part 3`, or nothing without a list.
  [[nodiscard]] std::string label_of(std::size_t part) const;
  /// Of the parts that repeat an earlier one.
  [[nodiscard]] std::uint64_t tied_bytes() const noexcept;

  Element element{};  ///< Without a list: that of all its bytes.
  std::shared_ptr<const List> list{};
};

/// Why a send of `total` bytes cannot go into a receive; or null. Unless both have parts, the two
/// must be of one size.
Failure check_manifests(const Manifest& send, const Manifest& receive, std::uint64_t total);
/// The same for halves of any two sizes.
Failure check_fit(const Manifest& send, std::uint64_t send_bytes, const Manifest& receive,
                  std::uint64_t receive_bytes);

}  // namespace peerlane
