// Names, sizes, configurations, cache entries and layouts.
#include <algorithm>
#include <cstring>
#include <filesystem>

#include "backend/device_name.hpp"
#include "base/checksum.hpp"
#include "base/failure.hpp"
#include "base/files.hpp"
#include "base/units.hpp"
#include "client/codec.hpp"
#include "jit/disk_cache.hpp"
#include "net/address.hpp"
#include "node/config.hpp"
#include "tests/fuzz/targets.hpp"
#include "transfer/peer/layout.hpp"

namespace test::fuzz {
namespace {

using namespace peerlane;

template <class Parse>
bool is_accepted(Parse parse, Errc refusal = Errc::invalid_argument) {
  const Failure failure = attempt(parse);
  require(!failure || failure->code() == refusal, failure ? failure->what() : "");
  require(!failure || std::strchr(failure->what(), '\x1b') == nullptr, "an escape in a message");
  return !failure;
}

void feed_text(std::string_view input, bool is_seed) {
  const bool is_device = is_accepted([&] { (void)backend::parse_device_name(input); });
  const bool is_size = parse_size(input).has_value();
  const auto time = parse_time(input);
  require(!time || time->count() >= 0, "a negative time");
  std::string url;
  if (is_accepted([&] { url = net::Url::parse(input).text(); }))
    require(is_accepted([&] { require(net::Url::parse(url).text() == url, "an address changed"); }),
            "an address does not read back");
  require(!is_seed || is_device || is_size || time || !url.empty(), "a seed is refused");
}

/// A configuration has files read, and those of the machine are not the fuzzer's to open.
bool may_leave_its_folder(std::string text) {
  std::erase_if(text, [](char each) { return each == '\0' || each == '\\'; });
  return std::ranges::any_of(std::array{"\"/", "..", "u002"},
                             [&](const char* way) { return text.find(way) != std::string::npos; });
}

void feed_config(std::string_view input, bool is_seed) {
  static const ScratchDirectory folder;
  if (!is_seed && may_leave_its_folder(std::string(input))) return;
  write_file(folder.path("secret"), "a secret that is long enough");
  write_file(folder.path("node.json"), input);
  node::Config config;
  const bool is_read = is_accepted([&] { config = node::read_config(folder.path("node.json")); });
  require(is_read ? !config.listen.empty() : !is_seed, "a refused seed, or nowhere to listen");
}

// The checksum is made to fit, or nothing would get past it.
void feed_cache(std::string_view input, bool is_seed) {
  static const ScratchDirectory folder;
  static jit::DiskCache cache(folder.path("cache"), 1 << 20);
  static const std::string path = [] {
    cache.store("", {});
    return std::filesystem::directory_iterator(folder.path("cache"))->path();
  }();
  const std::string body = std::string(8, '\0').append(input);
  write_file(path, "peerlane kernel 2\n" + client::encoded(checksum(body)) + body);
  const auto image = cache.find("");
  require(image ? input.substr(8).starts_with(image->code) : !is_seed,
          "a refused seed, or code that the entry lacks");
}

// The first two numbers choose a part of the view. No address is touched.
void feed_layout(std::string_view input, bool is_seed) {
  if (input.size() < 2) return;
  Numbers in(input);
  const std::uint64_t offset = in.number();
  const std::uint64_t bytes = in.number();
  std::vector<Extent> segments;
  Selection part;
  const bool is_read = is_accepted(
      [&] {
        const transfer::Layout layout(in.words(input.size() - 2));
        for (Address begin = Address{1} << 40; segments.size() < layout.segment_ids().size();
             begin += Address{1} << 32)
          segments.push_back({begin, begin + (1 << 18)});
        part = transfer::part_of(layout.within(segments), offset, bytes);
      },
      Errc::peer_lost);
  require(is_read ? part.size() == bytes : !is_seed, "a refused seed, or a part of another size");
  std::uint64_t left = std::min<std::uint64_t>(part.size(), 1024);
  part.part(part.size() - left, left).for_each_run([&](Extent run) {
    left -= run.size();
    require(
        std::ranges::any_of(
            segments, [&](Extent each) { return each.begin <= run.begin && run.end <= each.end; }),
        "a run outside its segments");
  });
  require(left == 0, "runs that do not add up");
}

}  // namespace

Target text_target() {
  return {feed_text,
          {"host", "cuda:0/private", "cuda:GPU-0a1b2c3d-0a1b-0a1b-0a1b-0a1b2c3d4e5f", "1.5GiB",
           "4K", "30s", "1.5ms", "tcp://[::1]:70", "tcp://a:0", "unix:a"}};
}

Target config_target() {
  const std::string least = R"({"devices": "all", "listen": ["unix:a"]})";
  std::string wide = "\xff\xfe";
  for (const char each : least) wide += {each, '\0'};
  return {feed_config,
          {least, wide, R"({ // Every key.
            "$schema": "s", "name": "a\u00e9", "devices": ["host", "cuda:0/private"],
            "secret_file": "secret", "tls": true, "listen": ["tcp://[::1]:0", "unix:a"],
            "peers": {"b": "", "c": "tcp://127.0.0.1:7"}, "metrics": "127.0.0.1:0", /* Or "". */
            "cache_dir": "c", "include_paths": ["."], "allow_host_kernels": false, "log_level": "off"})",
           R"({"devices": ["host"], "listen": ["unix:a"], "tls": {}, "limits": {"clients": 1e3,
            "frame_bytes": "1.5MiB", "client_timeout": "30s", "peers": 2, "staging_bytes": 4096}})"}};
}

Target cache_target() {
  return {feed_cache,
          {client::encoded("code"), client::encoded("code", "f", "?", "g", "kindkind")}};
}

Target layout_target() {
  constexpr int second_segment = Numbers::power(48);
  constexpr int minus_two = Numbers::power(64) - 2;
  return {feed_layout,
          {input_of({1, 9, 2, 0, 3, 4, 0, 4, second_segment, 4, 16, 2}),
           input_of({0, 32, 1, 2, 3, 64, 2, 4, minus_two, 4, 16})}};
}

}  // namespace test::fuzz
