// What the two kernel compilers share.
#pragma once

#include <peerlane/kernel.hpp>

#include <string>
#include <string_view>

#include "backend/code.hpp"

namespace peerlane::backend {

/// C++ that both compilers get. It defines `INFINITY` and `NAN`, and sees to it that
/// `decltype(__peerlane::kinds(entry))` is a `Kinds<types...>` with one `Parameter::type` for each
/// parameter.
extern const std::string_view prelude;

/// `source.name`, made safe to stand in a string literal.
std::string file_name(const KernelSource& source);

/// The user's macros, and then `text` behind a `#line` directive, so that messages count its own
/// lines.
std::string numbered_source(const Unit& unit, std::string_view text);

/// A C++ expression for the address of an entry, which may be mangled.
std::string address_expression(const std::string& entry);

/// Throws for a failed compile: `not_found` if the first error lies in `entry_file`, where the
/// compiler was given the entry's name; else `compile_failed`.
[[noreturn]] void raise_compile_error(const Unit& unit, std::string_view target,
                                      std::string_view log, std::string_view entry_file,
                                      std::string_view advice);

}  // namespace peerlane::backend
