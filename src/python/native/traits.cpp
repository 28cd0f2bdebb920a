#include "python/native/traits.hpp"

#include <algorithm>
#include <array>
#include <bit>

namespace peerlane::python {
namespace {

/// Of a scalar's letter in the buffer protocol.
char kind_of_format(std::string_view format) {
  const auto is_one_of = [&](std::string_view letters) {
    return format.size() == 1 && letters.find(format[0]) != std::string_view::npos;
  };
  if (is_one_of("efdg")) return 'f';
  if (is_one_of("bhilqn")) return 'i';
  if (is_one_of("BHILQN")) return 'u';
  if (format == "?") return 'b';
  return is_one_of("FDG") || (format.size() == 2 && format[0] == 'Z') ? 'c' : 'V';
}

}  // namespace

void JoinedTraits::add(const Traits& part, std::uint64_t bytes) {
  whole_.read_only |= part.read_only;
  for (const CurrentStream& stream : part.streams) {
    if (std::ranges::find(whole_.streams, stream) == whole_.streams.end())
      whole_.streams.push_back(stream);
  }
  if (bytes == 0) return;
  Element& common = whole_.manifest.element;
  const bool is_first = !std::exchange(has_bytes_, true);
  common = is_first || common == part.manifest.element ? part.manifest.element : Element{};
}

void TypedRuns::add(const Manifest& manifest, std::uint64_t begin, std::uint64_t end) {
  const auto append = [&](Element element, std::uint64_t bytes) {
    if (runs_.empty() || runs_.back().element != element) runs_.push_back({{}, element});
    runs_.back().bytes.range.end += bytes;
  };
  if (begin == end) return;
  if (!manifest.list || manifest.element.bytes != 0) return append(manifest.element, end - begin);
  std::uint64_t at = 0;
  for (auto part = manifest.list->parts.begin(); at < end; at += part++->bytes) {
    const std::uint64_t from = std::max(at, begin);
    if (const std::uint64_t to = std::min(at + part->bytes, end); from < to)
      append(part->element, to - from);
  }
}

Manifest TypedRuns::manifest() const {
  if (runs_.size() > 1) return Manifest::of(runs_, Manifest::Form::joined);
  return {runs_.empty() ? Element{} : runs_[0].element};
}

Element element_of(const DLDataType& type) {
  if (type.lanes != 1 || type.code == kDLOpaqueHandle || type.code >= Element::byte_swapped)
    return {};
  return {type.code, static_cast<std::uint8_t>(type.bits / 8)};
}

Element element_of(const Py_buffer& memory) {
  std::string_view format = memory.format;
  char order = '=';
  if (format.find_first_of("@=<>!^") == 0) {
    order = format[0] == '!' ? '>' : format[0];
    format.remove_prefix(1);
  }
  return element_of(order, kind_of_format(format), static_cast<std::uint64_t>(memory.itemsize));
}

Element element_of(char order, char kind, std::uint64_t bytes) {
  constexpr std::string_view kinds = "iufcb";
  constexpr std::array codes{Element::signed_integer, Element::unsigned_integer, Element::floating,
                             Element::complex, Element::boolean};
  const std::size_t index = kinds.find(kind);
  if (index == std::string_view::npos || bytes > UINT8_MAX) return {};
  Element element{codes[index], static_cast<std::uint8_t>(bytes)};
  if (bytes > 1 && order == (std::endian::native == std::endian::little ? '>' : '<'))
    element.code |= Element::byte_swapped;
  return element;
}

std::string find_mismatch(const Manifest& manifest, Element wanted) {
  if (!manifest.list) return matches(manifest.element, wanted) ? "" : name_of(manifest.element);
  const std::vector<Manifest::Part>& parts = manifest.list->parts;
  const auto found = std::ranges::find_if(
      parts, [&](const auto& part) { return part.bytes > 0 && !matches(part.element, wanted); });
  if (found == parts.end()) return {};
  return name_of(found->element) +
         manifest.label_of(static_cast<std::size_t>(found - parts.begin()));
}

void check_writable(const Traits& traits) {
  if (!traits.read_only) return;
  raise(Errc::invalid_argument,
        "the array is read-only, and would be written; pass a writable one, or to a kernel that "
        "only reads it, in_(array)");
}

}  // namespace peerlane::python
