#include "views/manifest.hpp"

#include "tests/support/checks.hpp"

namespace {

using pl::Element;
using pl::Manifest;

constexpr Element f32{Element::floating, 4};
constexpr Element i32{Element::signed_integer, 4};
constexpr Element u8{Element::unsigned_integer, 1};

struct Piece {
  std::uint64_t bytes = 0;
  Element element{};
  std::string key{};
};

/// As a peer would get it.
Manifest list_of(const std::vector<Piece>& pieces) {
  std::vector<Manifest::Item> items;
  std::uint64_t total = 0;
  for (const Piece& piece : pieces) {
    items.push_back({{{total, total + piece.bytes}}, piece.element, piece.key});
    total += piece.bytes;
  }
  return Manifest::decode(
      Manifest::of(items, pieces[0].key.empty() ? Manifest::Form::list : Manifest::Form::dict)
          .encoded(),
      total);
}

void check(const Manifest& send, const Manifest& receive) {
  if (const pl::Failure refusal = pl::check_manifests(send, receive, 16)) pl::raise(refusal);
}

TEST_CASE("scalars match by kind and width, and bytes match all") {
  const std::vector<Element> distinct{f32,
                                      i32,
                                      {Element::floating, 2},
                                      {Element::bfloat, 2},
                                      {Element::signed_integer, 2},
                                      {Element::signed_integer, 1},
                                      {Element::boolean, 1},
                                      {Element::floating, 8},
                                      {Element::complex, 8},
                                      {10, 1},
                                      {12, 1},
                                      {Element::floating + Element::byte_swapped, 4}};
  for (const Element& one : distinct) {
    CHECK((pl::matches(one, u8) && pl::matches({}, one)));
    for (const Element& other : distinct) CHECK(pl::matches(one, other) == (&one == &other));
  }
  CHECK(pl::matches(i32, {Element::unsigned_integer, 4}));
  CHECK(pl::name_of({10, 1}) == "float8_e4m3fn");
  CHECK(pl::name_of(distinct.back()) == "big-endian float32");
}

TEST_CASE("lists of one length agree part by part, and others byte by byte") {
  const Manifest mixed = list_of({{12, f32}, {4, i32}});
  CHECK_NOTHROW(check(mixed, mixed));
  CHECK_FAILS(check(mixed, list_of({{4, f32}, {12, f32}})), size_mismatch, "12 bytes in part 0");
  CHECK_FAILS(check(mixed, list_of({{12, f32}, {4, f32}})), invalid_argument, "int32 in part 1");
  CHECK_NOTHROW(check(mixed, list_of({{4, f32}, {0, i32}, {8, f32}, {4, u8}})));
  CHECK_FAILS(check(mixed, list_of({{4, f32}, {4, f32}, {8, f32}})), invalid_argument, "part 2");
  CHECK_NOTHROW(check(mixed, {}));
  CHECK_FAILS(check({f32}, mixed), invalid_argument, "float32 and the receive int32 in part 1");
}

TEST_CASE("dicts agree by key, and a dict is no list") {
  const Manifest sent = list_of({{8, f32, "k"}, {8, f32, "q"}});
  CHECK_NOTHROW(check(sent, sent));
  CHECK_NOTHROW(check(sent, {f32}));
  CHECK_FAILS(check(sent, list_of({{8, f32, "k"}, {8, f32, "v"}})), invalid_argument,
              "only the send has the key 'q'");
  CHECK_FAILS(check(sent, list_of({{8, f32, "a"}, {4, f32, "k"}, {4, f32, "q"}})), invalid_argument,
              "only the receive has the key 'a'");
  CHECK_FAILS(check(sent, list_of({{8, f32, "k"}, {4, f32, "q"}})), size_mismatch, "'q'");
  CHECK_FAILS(check(sent, list_of({{8, f32}, {8, f32}})), invalid_argument, "dict");
}

TEST_CASE("a manifest that is cut short, or does not fit its half, is refused") {
  const std::string text = list_of({{8, f32, "k"}, {8, f32, "q"}}).encoded();
  for (std::size_t length = 1; length < text.size(); ++length)
    CHECK_FAILS(Manifest::decode(text.substr(0, length), 16), invalid_argument);
  CHECK_FAILS(Manifest::decode(text, 15), invalid_argument);
  std::string tied_ahead = text;
  tied_ahead[9] = 1;
  CHECK_FAILS(Manifest::decode(tied_ahead, 16), invalid_argument);
}

}  // namespace
