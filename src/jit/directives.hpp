// What a text may ask of the preprocessor, read without running it. Pure.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace peerlane::jit {

/// `"path"` or `<path>`.
struct HeaderName {
  /// Of the start of `text`.
  static std::optional<HeaderName> parse(std::string_view text);

  std::string path;
  bool is_quoted = false;
};

/// Conditions, comments and literals around a directive are ignored, and where NVRTC and GCC read
/// a text differently both readings count. So it lists too much, and never too little.
struct Directives {
  explicit Directives(std::string_view text);

  /// What follows each `#include`, or another directive that reads a file, without comments.
  std::vector<std::string> operands;
  /// The header names in conditions, and those that follow `__has_include`.
  std::vector<HeaderName> tested;
  /// What looks like one in a macro's body, and so may reach `__has_include` too.
  std::vector<HeaderName> mentioned;
  /// The bodies of the macros without parameters.
  std::multimap<std::string, std::string, std::less<>> macros;
  bool has_include_next = false;
  /// A `__has_include` takes something other than a header name.
  bool has_computed_test = false;
  bool uses_clock = false;
  /// If not empty, what the text has that may hide a directive.
  std::string_view obstacle;
};

/// The header names that the macros in an operand may expand to.
struct Expansion {
  /// Any of a macro's definitions in `texts` may be in force, or none. Nothing if that takes
  /// arguments, `##` or a macro like `__FILE__`.
  static std::optional<Expansion> of(std::string_view operand,
                                     std::span<const Directives* const> texts);

  std::vector<HeaderName> names;
  /// All that were looked up, be they macros or not.
  std::set<std::string> identifiers;
};

}  // namespace peerlane::jit
