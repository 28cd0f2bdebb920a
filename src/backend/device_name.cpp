#include "backend/device_name.hpp"

#include <cctype>
#include <charconv>

#include "base/failure.hpp"

namespace peerlane::backend {
namespace {

bool parse_uuid(std::string_view text, std::string& uuid) {
  constexpr std::string_view form = "GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
  if (text.size() != form.size()) return false;
  for (std::size_t i = 0; i < form.size(); ++i) {
    const auto letter = static_cast<unsigned char>(text[i]);
    if (form[i] == 'x' ? std::isxdigit(letter) == 0 : text[i] != form[i]) return false;
    uuid += form[i] == 'x' ? static_cast<char>(std::tolower(letter)) : form[i];
  }
  return true;
}

bool parse_ordinal(std::string_view text, int& ordinal) {
  const auto [end, status] = std::from_chars(text.begin(), text.end(), ordinal);
  return status == std::errc{} && end == text.end() && text.front() != '-';
}

}  // namespace

DeviceName parse_device_name(std::string_view text) {
  constexpr std::string_view prefix = "cuda:";
  constexpr std::string_view suffix = "/private";
  DeviceName name;
  name.host = text == "host";
  if (name.host) return name;
  if (text.starts_with(prefix)) {
    std::string_view gpu = text.substr(prefix.size());
    name.private_context = gpu.ends_with(suffix);
    if (name.private_context) gpu.remove_suffix(suffix.size());
    if (parse_ordinal(gpu, name.ordinal) || parse_uuid(gpu, name.uuid)) return name;
  }
  raise(Errc::invalid_argument,
        "{} is not a device name; use cuda:N, cuda:GPU-<uuid>, either with /private after it, or "
        "host (`peerlane devices` lists them)",
        quote(text));
}

}  // namespace peerlane::backend
