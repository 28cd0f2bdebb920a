#include "views/manifest.hpp"

#include <algorithm>
#include <array>
#include <boost/unordered/unordered_flat_map.hpp>

namespace peerlane {
namespace {

using Form = Manifest::Form;
using Part = Manifest::Part;

/// The fixed fields of a part on the wire.
struct PartHeader {
  std::uint64_t bytes = 0;
  std::uint32_t first_alike = 0;
  std::uint16_t key_bytes = 0;
  Element element{};
};
static_assert(sizeof(PartHeader) == 16);

bool same_bytes(const Selection& one, const Selection& other) {
  if (one.range != other.range || !one.pattern != !other.pattern) return false;
  if (one.pattern == other.pattern) return true;
  const auto layout = [](const Pattern& pattern) {
    return std::tie(pattern.origin, pattern.run_bytes, pattern.dimensions, pattern.unit,
                    pattern.places, pattern.starts);
  };
  return layout(*one.pattern) == layout(*other.pattern);
}

Failure check_keys(std::span<const Part> sent, std::span<const Part> received) {
  const auto [ours, theirs] = std::ranges::mismatch(sent, received, {}, &Part::key, &Part::key);
  if (ours == sent.end() && theirs == received.end()) return {};
  const bool only_sent =
      theirs == received.end() || (ours != sent.end() && ours->key < theirs->key);
  return make_failure(Errc::invalid_argument,
                      "only the {} has the key {}, so nothing was written; give both the same keys",
                      only_sent ? "send" : "receive", quote((only_sent ? ours : theirs)->key));
}

Failure check_part_sizes(const Manifest& send, const Manifest& receive) {
  const std::vector<Part>& sent = send.list->parts;
  const auto [ours, theirs] =
      std::ranges::mismatch(sent, receive.list->parts, {}, &Part::bytes, &Part::bytes);
  if (ours == sent.end()) return {};
  return make_failure(Errc::size_mismatch,
                      "the send has {} bytes{} and the receive {}, so nothing was written; give "
                      "both the same parts in the same order, or concat() parts that are cut "
                      "differently",
                      ours->bytes, send.label_of(static_cast<std::size_t>(ours - sent.begin())),
                      theirs->bytes);
}

/// Bytes that the receive names twice are written twice, so they must get the same value.
Failure check_ties(const Manifest& send, const Manifest& receive, bool part_by_part) {
  for (std::size_t i = 0; i < receive.list->parts.size(); ++i) {
    const std::uint32_t first = receive.list->parts[i].first_alike;
    if (first == i ||
        (part_by_part && send.list->parts[i].first_alike == send.list->parts[first].first_alike))
      continue;
    return make_failure(Errc::invalid_argument,
                        "the receive has the same memory{} as{}, and the send does not, so nothing "
                        "was written; tie them on both sides, or leave one out",
                        receive.label_of(i), receive.label_of(first));
  }
  return {};
}

/// Compares the two types of each byte, however the sides are cut.
Failure check_elements(const Manifest& send, const Manifest& receive, std::uint64_t total) {
  const std::array whole{Part{total, send.element}, Part{total, receive.element}};
  const std::span<const Part> sent = send.list ? send.list->parts : std::span(whole).first(1);
  const std::span<const Part> received =
      receive.list ? receive.list->parts : std::span(whole).subspan(1);
  std::uint64_t sent_begin = 0;
  std::uint64_t received_begin = 0;
  for (std::size_t i = 0, j = 0; i < sent.size() && j < received.size();) {
    const std::uint64_t sent_end = sent_begin + sent[i].bytes;
    const std::uint64_t received_end = received_begin + received[j].bytes;
    if (std::max(sent_begin, received_begin) < std::min(sent_end, received_end) &&
        !matches(sent[i].element, received[j].element)) {
      return make_failure(Errc::invalid_argument,
                          "the send holds {}{} and the receive {}{}, so nothing was written; "
                          "convert one, or view one as uint8 to move the bits",
                          name_of(sent[i].element), send.label_of(i), name_of(received[j].element),
                          receive.label_of(j));
    }
    if (sent_end <= received_end) {
      sent_begin = sent_end;
      ++i;
    } else {
      received_begin = received_end;
      ++j;
    }
  }
  return {};
}

}  // namespace

bool matches(Element one, Element other) noexcept {
  const auto is_raw = [](Element element) {
    return element.bytes == 0 || element == Element{Element::unsigned_integer, 1};
  };
  const auto without_sign = [](Element element) {
    if (element.code % Element::byte_swapped == Element::unsigned_integer) --element.code;
    return element;
  };
  return is_raw(one) || is_raw(other) || without_sign(one) == without_sign(other);
}

std::string name_of(Element element) {
  constexpr std::array kinds{"int", "uint", "float", "opaque", "bfloat", "complex"};
  constexpr std::array named{
      "bool",           "float8_e3m4",     "float8_e4m3",   "float8_e4m3b11fnuz",
      "float8_e4m3fn",  "float8_e4m3fnuz", "float8_e5m2",   "float8_e5m2fnuz",
      "float8_e8m0fnu", "float6_e2m3fn",   "float6_e3m2fn", "float4_e2m1fn"};
  if (element.bytes == 0) return "bytes";
  const std::size_t code = element.code % Element::byte_swapped;
  const std::string order = code != element.code ? "big-endian " : "";
  if (code < kinds.size()) return fmt::format("{}{}{}", order, kinds[code], 8 * element.bytes);
  if (code - kinds.size() < named.size()) return order + named[code - kinds.size()];
  return fmt::format("{}DLPack's type {}", order, code);
}

Manifest Manifest::of(std::span<const Item> items, Form form) {
  auto list = std::make_shared<List>();
  list->form = form;
  list->parts.reserve(items.size());
  // By first byte and size. Of unlike views that share both, only the first can have a twin.
  boost::unordered_flat_map<std::pair<Address, std::uint64_t>, std::uint32_t> firsts(items.size());
  std::uint64_t encoded_bytes = 1;
  for (const Item& item : items) {
    encoded_bytes += sizeof(PartHeader) + item.key.size();
    if (encoded_bytes > max_encoded_bytes || item.key.size() > UINT16_MAX)
      raise(Errc::resource_limit,
            "{} parts and their keys take more than {} bytes, or one key more than {}; concat() "
            "some of them, or shorten the keys",
            items.size(), max_encoded_bytes, UINT16_MAX);
    auto first = static_cast<std::uint32_t>(list->parts.size());
    if (const std::uint64_t bytes = item.bytes.size(); bytes > 0 && form != Form::joined) {
      const std::uint32_t found =
          firsts.try_emplace({item.bytes.rows_at(0).begin, bytes}, first).first->second;
      if (found != first && same_bytes(items[found].bytes, item.bytes)) first = found;
    }
    list->parts.push_back({item.bytes.size(), item.element, first, item.key});
  }
  return {.list = std::move(list)};
}

std::string Manifest::encoded() const {
  if (!is_known()) return {};
  if (!list)
    return {static_cast<char>(Form::array), static_cast<char>(element.code),
            static_cast<char>(element.bytes)};
  std::string text(1, static_cast<char>(list->form));
  for (const Part& part : list->parts) {
    const PartHeader header{part.bytes, part.first_alike,
                            static_cast<std::uint16_t>(part.key.size()), part.element};
    text.append(reinterpret_cast<const char*>(&header), sizeof header).append(part.key);
  }
  return text;
}

Manifest Manifest::decode(std::string_view text, std::uint64_t total) {
  const auto require = [](bool holds) {
    if (!holds) raise(Errc::invalid_argument, "a manifest is malformed; see the protocol");
  };
  if (text.empty()) return {};
  const Form form{text[0]};
  if (form == Form::array) {
    require(text.size() == 3);
    return {{static_cast<std::uint8_t>(text[1]), static_cast<std::uint8_t>(text[2])}};
  }
  require((form == Form::list || form == Form::dict || form == Form::joined) &&
          text.size() <= max_encoded_bytes);
  auto list = std::make_shared<List>();
  list->form = form;
  for (text.remove_prefix(1); !text.empty();) {
    PartHeader header;
    require(text.copy(reinterpret_cast<char*>(&header), sizeof header) == sizeof header);
    text.remove_prefix(sizeof header);
    require(header.key_bytes <= text.size() && header.bytes <= total &&
            header.first_alike <= list->parts.size());
    list->parts.push_back({header.bytes, header.element, header.first_alike,
                           std::string(text.substr(0, header.key_bytes))});
    text.remove_prefix(header.key_bytes);
    total -= header.bytes;
  }
  require(total == 0);
  return {.list = std::move(list)};
}

std::string Manifest::label_of(std::size_t part) const {
  if (!list) return "";
  if (list->form == Form::dict) return " in " + quote(list->parts[part].key);
  if (list->form == Form::list) return fmt::format(" in part {}", part);
  std::uint64_t offset = 0;
  for (const Part& before : std::span(list->parts).first(part)) offset += before.bytes;
  return fmt::format(" from byte {}", offset);
}

std::uint64_t Manifest::tied_bytes() const noexcept {
  std::uint64_t bytes = 0;
  for (std::size_t i = 0; list && i < list->parts.size(); ++i)
    bytes += list->parts[i].first_alike != i ? list->parts[i].bytes : 0;
  return bytes;
}

Failure check_manifests(const Manifest& send, const Manifest& receive, std::uint64_t total) {
  if (!send.list && !receive.list && matches(send.element, receive.element)) return {};
  const bool both_list = send.has_parts() && receive.has_parts();
  if (both_list && send.list->form != receive.list->form)
    return make_failure(Errc::invalid_argument,
                        "only the {} is a dict, so the order of the parts is unknown and nothing "
                        "was written; pass a dict on both sides, or a list",
                        send.list->form == Form::dict ? "send" : "receive");
  Failure refusal;
  if (both_list && send.list->form == Form::dict)
    refusal = check_keys(send.list->parts, receive.list->parts);
  const bool part_by_part = both_list && send.list->parts.size() == receive.list->parts.size();
  if (!refusal && part_by_part) refusal = check_part_sizes(send, receive);
  if (!refusal && receive.list) refusal = check_ties(send, receive, part_by_part);
  return refusal ? refusal : check_elements(send, receive, total);
}

Failure check_fit(const Manifest& send, std::uint64_t send_bytes, const Manifest& receive,
                  std::uint64_t receive_bytes) {
  const bool fits = send_bytes == receive_bytes;
  // Of two lists, it is the part that the error should name.
  if ((send.is_known() || receive.is_known()) &&
      (fits || (send.has_parts() && receive.has_parts()))) {
    if (Failure refusal = check_manifests(send, receive, send_bytes)) return refusal;
  }
  if (fits) return {};
  return make_failure(Errc::size_mismatch,
                      "the send has {} bytes and the receive {}, so nothing was written; slice "
                      "them to one size",
                      send_bytes, receive_bytes);
}

}  // namespace peerlane
