// What the two kernel compilers share.
#pragma once

#include <peerlane/kernel.hpp>

#include <string>
#include <string_view>

namespace peerlane::backend {

/// C++ that both compilers get, so that `decltype(__peerlane::kinds(entry))` is a
/// `Kinds<letters...>` with one `detail::Kind` for each parameter.
extern const std::string_view kinds_prelude;

/// `source.name`, made safe to stand in a string literal.
std::string file_name(const KernelSource& source);

/// The user's source behind a `#line` directive, so that messages count its own lines.
std::string numbered_source(const KernelSource& source, std::string_view text);

/// Throws for a failed compile: `not_found` if the first error lies in `entry_file`, where the
/// compiler was given the entry's name; else `compile_failed`.
[[noreturn]] void raise_compile_error(const KernelSource& source, std::string_view target,
                                      std::string_view log, std::string_view entry_file,
                                      std::string_view advice);

}  // namespace peerlane::backend
