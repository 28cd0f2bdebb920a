#include "node/document.hpp"

#include <fmt/format.h>
#include <iconv.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <numeric>
#include <set>
#include <sstream>

#include "base/extent.hpp"
#include "base/failure.hpp"
#include "base/files.hpp"

namespace peerlane::node {
namespace {

using Json = Document::Json;
using namespace std::string_view_literals;

constexpr std::size_t longest_file = 1 << 20;
constexpr int deepest = 16;

/// Each byte-order mark, and the encoding that it declares. The third is the start of the first.
constexpr std::array<std::pair<std::string_view, const char*>, 4> byte_order_marks{
    {{"\xff\xfe\0\0"sv, "UTF-32"},
     {"\0\0\xfe\xff"sv, "UTF-32"},
     {"\xff\xfe"sv, "UTF-16"},
     {"\xfe\xff"sv, "UTF-16"}}};

std::string to_utf8(std::string bytes, const char* encoding, const std::string& file) {
  std::string text(2 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  std::size_t left = bytes.size();
  std::size_t room = text.size();
  if (iconv_t converter = iconv_open("UTF-8", encoding); address_of(converter) != ~Address{0}) {
    iconv(converter, &from, &left, &to, &room);
    iconv_close(converter);
  }
  if (left != 0)
    raise(Errc::invalid_argument, "{} cannot be read as {}; save it as UTF-8", quote(file),
          encoding);
  return text.substr(0, text.size() - room);
}

/// In UTF-8, which a file is unless its byte-order mark says otherwise; and without that mark.
std::string read_text(const std::string& file) {
  const std::string bytes = read_small_file(file);
  for (const auto& [mark, encoding] : byte_order_marks) {
    if (bytes.starts_with(mark)) return to_utf8(bytes, encoding, file);
  }
  return bytes.substr(bytes.starts_with("\xef\xbb\xbf") ? 3 : 0);
}

std::string path_to(const std::string& parent, std::string_view key) {
  return fmt::format("{}{}{}", parent, parent.empty() ? "" : ".", printable(key.substr(0, 80)));
}

std::string_view fix_for_syntax(std::string_view before, char found) {
  const std::size_t last = before.find_last_not_of(" \t\r\n");
  const char previous = last != std::string_view::npos ? before[last] : '\0';
  if ((found == '}' || found == ']') && previous == ',') return "remove the comma before it";
  if (found == '`') return "remove the backticks of Markdown";
  if (found == '\0' && previous == '\0') return R"(the file is empty; give "devices" and "listen")";
  if (found == '#') return "start a comment with //";
  if (found == '\'' || found == '\xe2') return "put text in straight double quotes";
  if (previous == '\\') return "write a backslash as \\\\";
  return found == '\0' ? "check for a bracket or a quote that is not closed"
                       : "check for a missing comma, quote or bracket";
}

std::size_t edit_distance(std::string_view one, std::string_view other) {
  std::vector<std::size_t> row(other.size() + 1);
  std::iota(row.begin(), row.end(), 0U);
  for (const char letter : one) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 0; i < other.size(); ++i) {
      const bool same = std::tolower(static_cast<unsigned char>(letter)) == other[i];
      diagonal = std::exchange(row[i + 1],
                               std::min({row[i] + 1, row[i + 1] + 1, diagonal + (same ? 0 : 1)}));
    }
  }
  return row.back();
}

}  // namespace

std::string read_small_file(const std::string& file) {
  std::error_code unknown;
  const bool is_stream = std::filesystem::is_character_file(file, unknown);
  if (const auto size = std::filesystem::file_size(file, unknown);
      is_stream || (!unknown && size > longest_file))
    raise(Errc::invalid_argument, "{} is no file of up to 1 MiB; check the path", quote(file));
  std::string bytes;
  if (const Failure failure = attempt([&] { bytes = read_file(file); }))
    raise(Errc::invalid_argument, "{}", failure->what());
  return bytes;
}

std::string suggest(std::string_view given, const std::vector<std::string_view>& known) {
  const auto distance = [&](std::string_view each) {
    return edit_distance(given.substr(0, 80), each);
  };
  const std::string_view nearest = *std::ranges::min_element(known, {}, distance);
  if (distance(nearest) <= std::max<std::size_t>(nearest.size() / 3, 2))
    return fmt::format("did you mean '{}'?", nearest);
  for (const std::string_view each : known) {
    if (given.size() > 3 && each.find(given) != std::string_view::npos)
      return fmt::format("did you mean '{}'?", each);
  }
  return fmt::format("use one of {}", fmt::join(known, ", "));
}

Document::Document(std::string file) : file_(std::move(file)), text_(read_text(file_)) {
  if (const std::size_t zero = text_.find('\0'); zero != std::string::npos)
    refuse_at(zero, fmt::format("it has a zero byte, as UTF-16 without a byte-order mark does; "
                                "save it as UTF-8, as with "
                                "`iconv -f UTF-16{}E -t UTF-8`",
                                zero % 2 == 0 ? 'B' : 'L'));
  try {
    parse();
  } catch (const Json::parse_error& error) {
    const std::size_t at = std::min(error.byte - 1, text_.size());
    std::string_view what = error.what();
    if (const std::size_t dash = what.find(" - "); dash != std::string_view::npos)
      what.remove_prefix(dash + 3);
    refuse_at(at, fmt::format("{}; {}", printable(what.substr(0, what.find(';'))),
                              fix_for_syntax(std::string_view(text_).substr(0, at), text_[at])));
  } catch (const Json::exception&) {
    refuse_at(0, "a number is too large; check them");
  }
}

void Document::parse() {
  struct Open {
    std::string path;
    bool is_list;
    std::set<std::string> keys{};
    std::size_t items = 0;
  };
  std::vector<Open> open;
  std::string path;
  std::istringstream input(text_);
  const auto note = [&](int depth, Json::parse_event_t event, const Json& value) {
    using Event = Json::parse_event_t;
    // Of the last byte that the parser has read, which only its input can tell.
    const std::size_t offset =
        static_cast<std::size_t>(input.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in)) - 1;
    if (depth > deepest) refuse_at(offset, "it is nested too deeply; check the brackets");
    if (event == Event::object_end || event == Event::array_end) {
      open.pop_back();
    } else if (event == Event::key) {
      const auto& key = value.get_ref<const std::string&>();
      const std::size_t start = text_.rfind('"', offset - 1);
      path = path_to(open.back().path, key);
      if (!open.back().keys.insert(key).second)
        refuse_at(start, fmt::format("{} is given twice; keep one", path));
      places_[path] = start;
    } else {
      if (!open.empty() && open.back().is_list) {
        path = fmt::format("{}[{}]", open.back().path, open.back().items++);
        places_[path] = value.is_string() ? text_.rfind('"', offset - 1) : offset;
      }
      if (event != Event::value) open.push_back({path, event == Event::array_start});
    }
    return true;
  };
  json_ = Json::parse(input, note, true, true);
}

void Document::refuse_at(std::size_t offset, std::string_view fault) const {
  std::size_t line = 1;
  std::size_t column = 1;
  for (std::size_t at = 0; at < offset; ++at) {
    const bool ends_line = text_[at] == '\n' || (text_[at] == '\r' && text_[at + 1] != '\n');
    line += ends_line ? 1 : 0;
    column = ends_line ? 1 : column + ((text_[at] & 0xc0) != 0x80 ? 1 : 0);
  }
  raise(Errc::invalid_argument, "{}:{}:{}: {}", printable(file_), line, column, fault);
}

void Document::Value::refuse(std::string_view fault) const {
  const auto place = document.places_.find(path);
  document.refuse_at(place != document.places_.end() ? place->second : 0,
                     fmt::format("{}: {}", path.empty() ? "the file" : path, fault));
}

std::string Document::Value::shown() const {
  if (json.is_string()) return fmt::format("the text {}", quote(json.get<std::string>()));
  if (json.is_structured()) return json.is_array() ? "a list" : "an object";
  return fmt::format("{}{}", json.is_number() ? "the number " : "", json.dump());
}

std::string Document::Value::text() const {
  if (!json.is_string()) refuse(fmt::format("it is {}; give text in double quotes", shown()));
  const auto& given = json.get_ref<const std::string&>();
  if (given.find('\0') != std::string::npos) refuse("it has a zero character; remove that");
  return given;
}

bool Document::Value::flag() const {
  if (!json.is_boolean())
    refuse(fmt::format("it is {}; give true or false, without quotes", shown()));
  return json.get<bool>();
}

std::vector<Document::Value> Document::Value::items(std::string_view example) const {
  if (!json.is_array() || json.empty())
    refuse(fmt::format("it is {}; give a list such as {}", json.is_array() ? "empty" : shown(),
                       example));
  std::vector<Value> all;
  for (const Json& item : json)
    all.push_back({document, item, fmt::format("{}[{}]", path, all.size())});
  return all;
}

std::map<std::string, Document::Value> Document::Value::members(
    const std::vector<std::string_view>& known) const {
  if (!json.is_object()) refuse(fmt::format("it is {}; give an object, in braces", shown()));
  std::map<std::string, Value> all;
  for (auto member = json.begin(); member != json.end(); ++member) {
    const Value value{document, member.value(), path_to(path, member.key())};
    if (!known.empty() && std::ranges::count(known, member.key()) == 0)
      value.refuse(fmt::format("there is no such key; {}", suggest(member.key(), known)));
    all.emplace(member.key(), value);
  }
  return all;
}

}  // namespace peerlane::node
