#include "jit/compiler.hpp"

#include <algorithm>
#include <cctype>
#include <filesystem>

#include "base/log.hpp"

namespace peerlane::jit {
namespace {

bool has_only(std::string_view text, std::string_view punctuation) {
  return text.find_first_not_of(' ') != std::string_view::npos &&
         std::all_of(text.begin(), text.end(), [&](char letter) {
           return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
                  punctuation.find(letter) != std::string_view::npos;
         });
}

void check_text(const std::string& name, const std::string& text) {
  if (const auto at = text.find('\0'); at != std::string::npos) {
    raise(Errc::invalid_argument, "{} has a zero byte at offset {}; pass it as UTF-8 text",
          quote(name), at);
  }
}

}  // namespace

void check_unit(const backend::Unit& unit) {
  const KernelSource& source = unit.source;
  for (const std::string& entry : unit.entries) {
    if (has_only(entry, "_:<>, *-")) continue;
    raise(Errc::invalid_argument,
          "the entry {} is not a function's name; give one like `scale` or `ops::scale<float>`",
          quote(entry));
  }
  check_text(source.name, source.source);
  for (const auto& [name, value] : source.defines) {
    check_text(name, value);
    if (has_only(name, "_") && std::isdigit(static_cast<unsigned char>(name[0])) == 0 &&
        value.find_first_of("\r\n") == std::string::npos && !value.ends_with('\\')) {
      continue;
    }
    raise(Errc::invalid_argument,
          "cannot define {} as {}; give an identifier, and a value of one line", quote(name),
          quote(value));
  }
  for (const auto& [name, text] : source.headers) {
    check_text(name, text);
    if (has_only(name, "_-+./ ") && !name.starts_with('/') && !name.ends_with('/') &&
        name.find("..") == std::string::npos)
      continue;
    raise(Errc::invalid_argument, "the header name {} is not a relative path like `ops/math.cuh`",
          quote(name));
  }
  for (const std::string& path : source.include_paths) check_text(path, path);
}

void check_include_paths(const KernelSource& source) {
  for (const std::string& path : source.include_paths) {
    if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) continue;
    raise(Errc::not_found, "the include path {} is not a directory; correct it, or leave it out",
          quote(path));
  }
}

std::optional<std::string> key_of(const backend::Unit& unit, const Includes& includes,
                                  backend::Context& context) {
  if (!includes.is_cacheable) return {};
  const KernelSource& source = unit.source;
  std::string key;
  const auto add = [&](char tag, std::string_view text) {
    key += fmt::format("{}{}:{}\n", tag, text.size(), text);
  };
  add('r', context.recipe(source));
  add('n', source.name);
  add('c', source.checked ? "checked" : "");
  add('s', source.source);
  add('i', includes.fingerprint);
  for (const std::string& entry : unit.entries) add('e', entry);
  for (const auto& [name, value] : source.defines) add('d', fmt::format("{}={}", name, value));
  for (const auto& [name, text] : source.headers) add('h', fmt::format("{}={}", name, text));
  return key;
}

backend::Image Compiler::compile(backend::Unit unit, backend::Context& context) {
  const std::vector<std::string> system = context.system_includes();
  const Includes includes = find_includes(unit, system);
  unit.undefined = includes.undefined;
  const std::optional<std::string> key = key_of(unit, includes, context);
  if (auto image = key ? cache_.find(*key) : std::nullopt) {
    ++cache_hits_;
    return std::move(*image);
  }
  if (logs_) {
    std::string text =
        fmt::format("compiling {} with\n{}", quote(unit.source.name), context.recipe(unit.source));
    for (const std::string& entry : unit.entries) text += fmt::format("entry {}\n", entry);
    for (const auto& [name, value] : unit.source.defines)
      text += fmt::format("#define {} {}\n", name, value);
    log::requested(text + unit.source.source);
  }
  ++compiles_;
  backend::Image image;
  const Failure failure = attempt([&] { image = context.compile(unit); });
  // If a file was changed meanwhile, the log may show what the unit may not read, and the image
  // must not be filed under the earlier contents.
  const Includes afterwards = find_includes(unit, system);
  if (failure) raise(failure);
  if (key && key == key_of(unit, afterwards, context)) cache_.store(*key, image);
  return image;
}

}  // namespace peerlane::jit
