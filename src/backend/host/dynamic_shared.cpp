#include "backend/host/dynamic_shared.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <span>
#include <vector>

namespace peerlane::backend::host {
namespace {

bool is_word(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
}

std::size_t token_length(std::string_view rest) {
  const auto through = [&](std::string_view end, std::size_t from) {
    const std::size_t at = rest.find(end, from);
    return at == std::string_view::npos ? rest.size() : at + end.size();
  };
  if (rest.starts_with("//")) return through("\n", 2);
  if (rest.starts_with("/*")) return through("*/", 2);
  if (rest.starts_with("R\"")) {
    const std::size_t open = std::min(rest.find('('), rest.size());
    return through(fmt::format("){}\"", rest.substr(2, open - 2)), open);
  }
  std::size_t length = 1;
  if (rest[0] == '"' || rest[0] == '\'') {
    while (length < rest.size() && rest[length] != rest[0] && rest[length] != '\n') {
      length += rest[length] == '\\' ? 2U : 1U;
    }
    return std::min(length + 1, rest.size());
  }
  const bool number = std::isdigit(static_cast<unsigned char>(rest[0])) != 0;
  while (is_word(rest[0]) && length < rest.size() &&
         (is_word(rest[length]) || (number && rest[length] == '\''))) {
    ++length;
  }
  return length;
}

/// The tokens up to a `;` or a brace, with the white space between them.
using Statement = std::span<const std::string_view>;

void rewrite(Statement statement, std::string& result) {
  const auto has = [&](std::string_view word) {
    return std::find(statement.begin(), statement.end(), word) != statement.end();
  };
  const bool dynamic = has("extern") && has("__shared__");
  const auto opens_empty_brackets = [&](std::size_t at) {
    std::string next;
    for (; at < statement.size() && next.size() < 2; ++at) {
      if (std::isspace(static_cast<unsigned char>(statement[at][0])) == 0) next += statement[at];
    }
    return next == "[]";
  };
  bool unbound = false;
  int depth = 0;
  for (std::size_t i = 0; i < statement.size(); ++i) {
    const std::string_view token = statement[i];
    if (dynamic && is_word(token[0]) && opens_empty_brackets(i + 1)) {
      result.append("(&").append(token).append(")");
      unbound = true;
      depth = 0;
      continue;
    }
    depth += token == "(" || token == "[" ? 1 : token == ")" || token == "]" ? -1 : 0;
    if (unbound && depth == 0 && (token == "," || token == ";")) {
      result += " = __peerlane::DynamicShared{}";
      unbound = false;
    }
    result += dynamic && token == "extern" ? "static" : token;
  }
}

}  // namespace

std::string bind_dynamic_shared(std::string_view source) {
  std::string result;
  std::vector<std::string_view> statement;
  while (!source.empty()) {
    const std::string_view token = source.substr(0, token_length(source));
    source.remove_prefix(token.size());
    statement.push_back(token);
    if (token == ";" || token == "{" || token == "}" || source.empty()) {
      rewrite(statement, result);
      statement.clear();
    }
  }
  return result;
}

}  // namespace peerlane::backend::host
