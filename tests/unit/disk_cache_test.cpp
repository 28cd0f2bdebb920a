#include "jit/disk_cache.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>

#include "base/checksum.hpp"
#include "base/files.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/kernels.hpp"
#include "tests/unit/failing_files.hpp"

namespace {

namespace fs = std::filesystem;
using peerlane::jit::DiskCache;

const pl::backend::Image image{"code", {{"k", U"pi"}, {"j"}}};

std::vector<fs::path> files_in(const std::string& directory) {
  return {fs::directory_iterator(directory), fs::directory_iterator()};
}

/// The file that holds `image` for the key "123456789".
std::string entry_of_format(int format) {
  const auto number = [](std::uint64_t value) {
    return std::string(reinterpret_cast<const char*>(&value), 8);
  };
  std::string body;
  for (const std::string& field :
       std::vector<std::string>{"123456789", "code", "k", {"p\0\0\0i\0\0\0", 8}, "j", "?"})
    body += number(field.size()) + field;
  return "peerlane kernel " + std::to_string(format) + "\n" + number(pl::checksum(body)) + body;
}

TEST_CASE("an entry of format 2 is exactly these bytes, and any damage to it is a miss") {
  const std::string expected = entry_of_format(2);
  const pl::ScratchDirectory scratch;
  const std::string path =
      scratch.path("995dc9bbdf1939fa-2.plk");  // The CRC's published check value.
  DiskCache cache(scratch.path(""), 1000);
  cache.store("123456789", image);
  REQUIRE(pl::read_file(path) == expected);
  const auto found = cache.find("123456789");
  REQUIRE(found);
  CHECK((found->code == "code" && found->entries[0].kinds == U"pi" &&
         found->entries[1].symbol == "j" && !found->entries[1].kinds));

  const test::Setting quiet("PEERLANE_LOG", "off");
  fs::permissions(path, fs::perms::group_write, fs::perm_options::add);
  CHECK_FALSE(cache.find("123456789"));
  fs::permissions(path, fs::perms::owner_all);
  for (std::size_t at = 0; at < expected.size(); ++at) {
    std::string flipped = expected;
    flipped[at] ^= 0x10;
    for (const std::string& damaged : {flipped, expected.substr(0, at)}) {
      pl::write_file(path, damaged);
      REQUIRE_FALSE(cache.find("123456789"));
    }
  }
}

TEST_CASE("an entry of format 1 is neither read nor overwritten, and is evicted in its turn") {
  const pl::ScratchDirectory scratch;
  const test::Setting quiet("PEERLANE_LOG", "off");
  const std::string old = scratch.path("995dc9bbdf1939fa-1.plk");
  const std::string renamed = scratch.path("995dc9bbdf1939fa-2.plk");
  for (const std::string& path : {old, renamed}) {
    pl::write_file(path, entry_of_format(1));
    fs::permissions(path, fs::perms::owner_all);
    fs::last_write_time(path, fs::last_write_time(path) - 1h);
  }
  DiskCache cache(scratch.path(""), 2 * entry_of_format(2).size());
  CHECK_FALSE(cache.find("123456789"));
  cache.store("123456789", image);
  CHECK(pl::read_file(old) == entry_of_format(1));
  cache.store("a", image);
  CHECK_FALSE(fs::exists(old));
  CHECK((cache.find("123456789") && cache.find("a")));
}

TEST_CASE("past its limit the cache drops what was used longest ago, and no file of the user's") {
  const pl::ScratchDirectory scratch;
  pl::write_file(scratch.path("notes.txt"), std::string(5000, 'x'));
  DiskCache cache(scratch.path(""), 200);  // Two entries.
  cache.store("a", image);
  cache.store("b", image);
  for (const fs::path& path : files_in(scratch.path("")))
    fs::last_write_time(path, fs::last_write_time(path) - 1h);
  CHECK(cache.find("a"));
  cache.store("c", image);
  CHECK((cache.find("a") && !cache.find("b") && cache.find("c")));
  CHECK(files_in(scratch.path("")).size() == 3);
}

TEST_CASE("a full, read-only or impossible cache costs one warning") {
  const pl::ScratchDirectory scratch;
  const test::Setting level("PEERLANE_LOG", "warning");
  pl::write_file(scratch.path("file"), "");
  for (const auto& [name, error] : {std::pair("full", ENOSPC), std::pair("read-only", EROFS),
                                    std::pair("file/below", ENOTDIR)}) {
    test::fail_file_calls(scratch.path(name), {error}, 1, 0);
    DiskCache cache(scratch.path(name), 1000);
    const std::string log = test::stderr_of([&] {
      cache.store("a", image);
      cache.store("b", image);
    });
    CHECK(std::count(log.begin(), log.end(), '\n') == 1);
    CHECK(log.find(std::generic_category().message(error)) != std::string::npos);
    CHECK_FALSE(cache.find("a"));
  }
}

TEST_CASE("16 processes compile one kernel into one empty cache, while file calls fail") {
  const pl::ScratchDirectory scratch;
  const test::Setting quiet("PEERLANE_LOG", "off");
  const auto works = [&] {
    const pl::Runtime rt({.devices = {"host"}, .cache_dir = scratch.path("cache")});
    const pl::Buffer x = test::upload(rt.device(0), std::vector{0U});
    for (int i = 0; i < 3; ++i)
      rt.device(0).launch(test::compile(rt.device(0), "add"), {}, x, 1U, std::size_t{1});
    return test::download<unsigned>(x) == std::vector{3U};
  };
  std::array<pid_t, 16> children{};
  for (std::uint32_t i = 0; i < children.size(); ++i) {
    children[i] = fork();
    if (children[i] != 0) continue;
    test::fail_file_calls(scratch.path("cache"), {ENOENT, ESTALE, EBUSY}, 3, i);
    _exit(works() ? 0 : 1);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    CHECK(status == 0);
  }
  CHECK(files_in(scratch.path("cache")).size() == 1);
}

}  // namespace
