// Names, sizes, configurations and cache entries.
#include <cstring>
#include <filesystem>

#include "backend/device_name.hpp"
#include "base/checksum.hpp"
#include "base/failure.hpp"
#include "base/files.hpp"
#include "base/units.hpp"
#include "jit/disk_cache.hpp"
#include "net/address.hpp"
#include "node/config.hpp"
#include "tests/fuzz/targets.hpp"

namespace test::fuzz {
namespace {

using namespace peerlane;

template <class Parse>
bool is_accepted(Parse parse) {
  const Failure failure = attempt(parse);
  require(!failure || failure->code() == Errc::invalid_argument, failure ? failure->what() : "");
  require(!failure || std::strchr(failure->what(), '\x1b') == nullptr, "an escape in a message");
  return !failure;
}

}  // namespace

void feed_text(std::string_view input) {
  is_accepted([&] { (void)backend::parse_device_name(input); });
  (void)parse_size(input);
  require(parse_time(input).value_or(std::chrono::seconds(0)).count() >= 0, "a negative time");
  if (std::string text; is_accepted([&] { text = net::Url::parse(input).text(); }))
    require(
        is_accepted([&] { require(net::Url::parse(text).text() == text, "an address changed"); }),
        "an address does not read back");
}

void feed_config(std::string_view input) {
  static const ScratchDirectory folder;
  write_file(folder.path("secret"), "a secret that is long enough");
  write_file(folder.path("node.json"), input);
  node::Config config;
  if (is_accepted([&] { config = node::read_config(folder.path("node.json")); }))
    require(!config.listen.empty(), "a node that listens nowhere");
}

// The checksum is made to fit, or nothing would get past it.
void feed_cache(std::string_view input) {
  static const ScratchDirectory folder;
  static jit::DiskCache cache(folder.path("cache"), 1 << 20);
  cache.store("", {});
  const std::string path = std::filesystem::directory_iterator(folder.path("cache"))->path();
  const std::string body = std::string(8, '\0').append(input);
  const std::uint64_t sum = checksum(body);
  write_file(path, std::string("peerlane kernel 1\n")
                       .append(reinterpret_cast<const char*>(&sum), sizeof sum)
                       .append(body));
  if (const auto image = cache.find(""))
    require(input.substr(8).starts_with(image->code), "code that the entry lacks");
}

}  // namespace test::fuzz
