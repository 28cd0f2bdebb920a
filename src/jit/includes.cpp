#include "jit/includes.hpp"

#include <algorithm>
#include <filesystem>
#include <set>

#include "base/checksum.hpp"
#include "base/failure.hpp"
#include "base/files.hpp"

namespace peerlane::jit {
namespace {

namespace fs = std::filesystem;
constexpr auto npos = std::string_view::npos;

/// Past blanks, joined lines and block comments.
std::string_view skip_blanks(std::string_view text) {
  while (true) {
    text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
    const std::size_t end = text.starts_with("/*") ? text.find("*/", 2) : npos;
    const std::size_t gap = text.starts_with("\\\n")     ? 2
                            : text.starts_with("\\\r\n") ? 3
                            : end != npos                ? end + 2
                                                         : 0;
    if (gap == 0) return text;
    text.remove_prefix(gap);
  }
}

/// Whether only blanks, a comment or a byte-order mark end `before`'s last line.
bool may_begin_line(std::string_view before) {
  before = before.substr(0, before.find_last_not_of(" \t\f\v") + 1);
  return before.empty() || before.ends_with('\n') || before.ends_with('\r') ||
         before.ends_with("*/") || before == "\xEF\xBB\xBF";
}

class Scanner {
 public:
  Scanner(const KernelSource& source, const std::vector<std::string>& system)
      : source_(source), system_(system) {}

  /// False if the output cannot be foretold.
  bool scan(std::string_view text, const fs::path& directory) {
    for (const char* clock : {"__DATE__", "__TIME__", "__TIMESTAMP__"}) {
      if (text.find(clock) != npos) return false;
    }
    for (const std::string_view opener : {"#", "__has_include"}) {
      for (auto at = text.find(opener); at != npos; at = text.find(opener, at + 1)) {
        if (opener == "#" && !may_begin_line(text.substr(0, at))) continue;
        std::string_view rest = skip_blanks(text.substr(at + opener.size()));
        const std::string_view word = opener != "#"                      ? "("
                                      : rest.starts_with("include_next") ? "include_next"
                                                                         : "include";
        if (rest.starts_with(word) && !follow(skip_blanks(rest.substr(word.size())), directory))
          return false;
      }
    }
    return true;
  }

  std::string fingerprint;

 private:
  bool follow(std::string_view operand, const fs::path& directory) {
    if (!operand.starts_with('"') && !operand.starts_with('<')) return false;
    const std::string name(operand.substr(1, operand.find_first_of("\">\n", 1) - 1));
    for (const std::string& place : system_)
      fingerprint += file_identity(fs::path(place) / name) + '\n';
    std::vector<fs::path> places = {directory, fs::path(source_.name).parent_path(), ""};
    places.insert(places.end(), source_.include_paths.begin(), source_.include_paths.end());
    return std::all_of(places.begin(), places.end(), [&](const fs::path& place) {
      std::error_code ignored;
      const fs::path path = place / name;
      if (!fs::is_regular_file(path, ignored)) return true;
      const fs::path real = fs::canonical(path, ignored);
      if (!seen_
               .insert(fs::canonical(fs::absolute(path, ignored).parent_path(), ignored) /
                       path.filename())
               .second)
        return true;
      std::string text;
      if (attempt([&] { text = read_file(real); })) return false;
      fingerprint += fmt::format("{} {} {:016x}\n", real.string(), text.size(), checksum(text));
      return scan(text, path.parent_path());
    });
  }

  const KernelSource& source_;
  const std::vector<std::string>& system_;
  std::set<fs::path> seen_;
};

}  // namespace

std::optional<std::string> fingerprint_includes(const KernelSource& source,
                                                const std::vector<std::string>& system) {
  Scanner scanner(source, system);
  bool known = scanner.scan(source.source, "");
  for (const auto& [name, text] : source.headers)
    known = known && scanner.scan(text, fs::path(name).parent_path());
  for (const auto& [name, value] : source.defines) known = known && scanner.scan(value, "");
  return known ? std::optional(std::move(scanner.fingerprint)) : std::nullopt;
}

}  // namespace peerlane::jit
