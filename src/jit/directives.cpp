#include "jit/directives.hpp"

#include <algorithm>

namespace peerlane::jit {
namespace {

constexpr auto npos = std::string_view::npos;
constexpr std::string_view blanks = " \t\f\v\r";

bool is_ascii(char letter) { return static_cast<unsigned char>(letter) < 128; }

bool is_word(char letter) {
  return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') ||
         (letter >= '0' && letter <= '9') || letter == '_';
}

std::string_view leading_word(std::string_view text) {
  return {text.begin(), std::ranges::find_if_not(text, is_word)};
}

std::string_view trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

/// Joins each line that ends in a backslash, and then only in `trailing` characters, to the next.
std::string splice_lines(std::string_view text, std::string_view trailing) {
  std::string result;
  result.reserve(text.size());
  for (auto at = text.find('\\'); at != npos; at = text.find('\\')) {
    const std::size_t end = text.find_first_not_of(trailing, at + 1);
    const bool splices = end != npos && text[end] == '\n';
    result += text.substr(0, splices ? at : at + 1);
    text.remove_prefix(splices ? end + 1 : at + 1);
  }
  return result += text;
}

/// Past blanks and block comments. It stops at a comment whose end a compiler may take for part of
/// a multibyte character.
std::string_view skip_blanks(std::string_view text) {
  constexpr std::size_t max_character_bytes = 6;
  while (true) {
    text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
    const std::size_t end = text.starts_with("/*") ? text.find("*/", 2) : npos;
    if (end == npos) return text;
    const std::size_t last = std::min(end, max_character_bytes);
    if (!std::ranges::all_of(text.substr(end - last, last), is_ascii)) return text;
    text.remove_prefix(end + 2);
  }
}

/// To the end of the directive, with a space for each comment.
std::string rest_of_line(std::string_view text) {
  std::string line;
  while (!text.empty() && text[0] != '\n' && !text.starts_with("//")) {
    if (const std::string_view after = skip_blanks(text); after.size() < text.size()) {
      line += ' ';
      text = after;
      continue;
    }
    const std::size_t close = text[0] == '"' ? text.find_first_of("\"\n", 1) : npos;
    const std::size_t length = close != npos && text[close] == '"' ? close + 1 : 1;
    line += text.substr(0, length);
    text.remove_prefix(length);
  }
  return std::string(trim(line));
}

/// Whether only blanks, a comment or a byte-order mark end `before`'s last line.
bool may_begin_line(std::string_view before) {
  before = before.substr(0, before.find_last_not_of(blanks) + 1);
  return before.empty() || before.ends_with('\n') || before.ends_with("*/") ||
         before == "\xEF\xBB\xBF";
}

/// Those that begin the line or a macro's argument.
void add_header_names(std::string_view line, std::vector<HeaderName>& names) {
  while (true) {
    if (const std::optional<HeaderName> name = HeaderName::parse(trim(line)))
      names.push_back(*name);
    const std::size_t next = line.find_first_of("(,");
    if (next == npos) return;
    line.remove_prefix(next + 1);
  }
}

/// `text` follows the `#`.
void read_directive(std::string_view text, Directives& found) {
  const auto take_word = [&] {
    text = skip_blanks(text);
    const std::string_view word = leading_word(text);
    text.remove_prefix(word.size());
    if (word.empty() && text.starts_with("/*")) found.obstacle = "a comment within a directive";
    if (text.starts_with("\\u") || text.starts_with("\\U"))
      found.obstacle = "a universal character name in a directive";
    return word;
  };
  const std::string_view word = take_word();
  if (word == "include" || word == "include_next" || word == "import" || word == "embed") {
    found.has_include_next |= word == "include_next";
    text = skip_blanks(text);
    // No comment begins within a header name.
    const std::optional<HeaderName> name = HeaderName::parse(text);
    found.operands.push_back(name ? std::string(text.substr(0, name->path.size() + 2))
                                  : rest_of_line(text));
  } else if (word == "define") {
    const std::string_view name = take_word();
    const std::string body = rest_of_line(text);
    const bool has_parameters = text.starts_with('(');
    add_header_names(std::string_view(body).substr(has_parameters ? body.find(')') + 1 : 0),
                     found.mentioned);
    if (!has_parameters) found.macros.emplace(name, body);
  } else if (word == "if" || word == "elif") {
    add_header_names(rest_of_line(text), found.tested);
  }
}

/// `text` has had its lines spliced.
void read(std::string_view text, Directives& found) {
  for (const std::string_view hash : {"#", "%:"}) {
    for (auto at = text.find(hash); at != npos; at = text.find(hash, at + 1)) {
      if (may_begin_line(text.substr(0, at))) read_directive(text.substr(at + hash.size()), found);
    }
  }
  for (auto at = text.find("__has_"); at != npos; at = text.find("__has_", at + 1)) {
    const std::string_view word = leading_word(text.substr(at));
    if (!word.starts_with("__has_include") && word != "__has_embed") continue;
    const std::string_view rest = skip_blanks(text.substr(at + word.size()));
    if (!rest.starts_with('(')) continue;
    if (const std::optional<HeaderName> name = HeaderName::parse(skip_blanks(rest.substr(1)))) {
      found.tested.push_back(*name);
    } else {
      found.has_computed_test = true;
    }
  }
  for (const char* clock : {"__DATE__", "__TIME__", "__TIMESTAMP__"})
    found.uses_clock |= text.find(clock) != npos;
  if (text.find(".incbin") != npos) found.obstacle = "the assembler's .incbin";
}

class Expander {
 public:
  using Texts = std::set<std::string>;

  explicit Expander(std::span<const Directives* const> texts) : texts_(texts) {}

  std::optional<Texts> expand(std::string_view text) {
    Texts results{""};
    while (!text.empty()) {
      const std::string_view word = leading_word(text);
      const std::size_t close = text[0] == '"' ? text.find('"', 1) : npos;
      const std::string_view token =
          !word.empty() ? word : text.substr(0, close != npos ? close + 1 : 1);
      if (word.empty() && close == npos && token.find_first_of(" ./<>+-") == npos) return {};
      text.remove_prefix(token.size());
      const std::optional<Texts> tails = word.empty() || (word[0] >= '0' && word[0] <= '9')
                                             ? Texts{std::string(token)}
                                             : expand_identifier(std::string(word));
      if (!tails) return {};
      Texts longer;
      for (const std::string& head : results) {
        for (const std::string& tail : *tails) {
          if (++steps_ > max_steps || head.size() + tail.size() > max_bytes) return {};
          longer.insert(head + tail);
        }
      }
      results = std::move(longer);
    }
    return results;
  }

  std::set<std::string> identifiers;

 private:
  static constexpr std::size_t max_steps = 4096;
  static constexpr std::size_t max_bytes = 4096;
  static constexpr std::size_t max_depth = 32;

  std::optional<Texts> expand_identifier(const std::string& name) {
    if ((name.starts_with("__") && name.ends_with("__")) || active_.size() >= max_depth) return {};
    identifiers.insert(name);
    Texts results{name};
    if (!active_.insert(name).second) return results;
    for (const Directives* text : texts_) {
      for (auto [macro, end] = text->macros.equal_range(name); macro != end; ++macro) {
        std::optional<Texts> more = expand(macro->second);
        if (!more) return {};
        results.merge(*more);
      }
    }
    active_.erase(name);
    return results;
  }

  std::span<const Directives* const> texts_;
  std::set<std::string> active_;  ///< A macro does not expand within itself.
  std::size_t steps_ = 0;
};

}  // namespace

std::optional<HeaderName> HeaderName::parse(std::string_view text) {
  if (!text.starts_with('"') && !text.starts_with('<')) return {};
  const bool is_quoted = text[0] == '"';
  // Compilers differ on whether a backslash escapes.
  const std::size_t end = text.find_first_of(is_quoted ? "\"\\\n" : ">\\\n", 1);
  if (end == npos || text[end] != (is_quoted ? '"' : '>')) return {};
  return HeaderName{std::string(text.substr(1, end - 1)), is_quoted};
}

Directives::Directives(std::string_view text) {
  if (text.find('\0') != npos) obstacle = "a zero byte";
  for (auto at = text.find('\r'); at != npos; at = text.find('\r', at + 1)) {
    if (at + 1 < text.size() && text[at + 1] != '\n')
      obstacle = "a carriage return without a line feed";
  }
  // GCC also splices where blanks follow the backslash, and NVRTC does not.
  const std::string for_nvrtc = splice_lines(text, "\r");
  const std::string for_gcc = splice_lines(text, blanks);
  read(for_nvrtc, *this);
  if (for_gcc != for_nvrtc) read(for_gcc, *this);
}

std::optional<Expansion> Expansion::of(std::string_view operand,
                                       std::span<const Directives* const> texts) {
  Expander expander(texts);
  const std::optional<Expander::Texts> results = expander.expand(operand);
  if (!results) return {};
  Expansion expansion{{}, std::move(expander.identifiers)};
  for (const std::string& result : *results) {
    const std::string_view text = trim(result);
    if (text.find_first_of("\"<") == npos) continue;  // The compiler would refuse it.
    const std::optional<HeaderName> name = HeaderName::parse(text);
    // Compilers differ on which spaces between tokens they keep.
    if (!name || name->path.size() + 2 != text.size() ||
        (!name->is_quoted && text.find_first_of(" \"") != npos))
      return {};
    expansion.names.push_back(*name);
  }
  return expansion;
}

}  // namespace peerlane::jit
