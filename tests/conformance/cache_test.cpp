// The disk cache, as a program sees it.
#include <filesystem>

#include "base/files.hpp"
#include "tests/support/rig.hpp"

namespace {

using namespace test;

struct Cached {
  Cached() { write_header("#define INNER 1"); }

  void write_header(const char* inner) const {
    pl::write_file(scratch.path("outer.h"), "#  include \"inner.h\"");
    pl::write_file(scratch.path("inner.h"), inner);
  }

  /// The kernel's result, and whether the cache had it.
  [[nodiscard]] std::pair<int, bool> run() const {
    const pl::Device device = rt.device(0);
    const std::uint64_t compiles = rt.stats().compiles;
    const pl::Buffer x = device.allocate(4);
    device.launch(device.compile(source), {}, pl::out(x));
    const int result = download<int>(x)[0];
    return {result, rt.stats().compiles == compiles};
  }

  pl::ScratchDirectory scratch;
  pl::Runtime rt{{.devices = {rig().devices[0]}, .cache_dir = scratch.path("cache/of kernels")}};
  pl::KernelSource source{.source =
                              "#include <outer.h>\n#include <given.h>\n__global__ void k(int* x) { "
                              "*x = INNER + GIVEN + DEFINED; }",
                          .entry = "k",
                          .defines = {{"DEFINED", "100"}},
                          .headers = {{"given.h", "#define GIVEN 10"}},
                          .include_paths = {scratch.path("")}};
};

TEST_CASE_FIXTURE(Cached, "each change misses the cache, and an unchanged rerun hits") {
  const auto misses_then_hits = [&](int expected) {
    return run() == std::pair(expected, false) && run() == std::pair(expected, true);
  };
  CHECK(misses_then_hits(111));
  write_header("#define INNER 2");
  CHECK(misses_then_hits(112));
  source.headers["given.h"] = "#define GIVEN 20";
  CHECK(misses_then_hits(122));
  source.defines["DEFINED"] = "200";
  CHECK(misses_then_hits(222));
  source.source.insert(source.source.size() - 3, " + 1000");
  CHECK(misses_then_hits(1222));
  source.line_info = true;
  CHECK(misses_then_hits(1222));
  CHECK(rt.stats().cache_hits == 6);
}

TEST_CASE_FIXTURE(Cached, "a source whose includes cannot be foretold is never cached") {
  source.defines["HEADER"] = "<outer.h>";
  source.source.replace(9, 9, "HEADER");
  CHECK(run() == std::pair(111, false));
  write_header("#define INNER 2");
  CHECK(run() == std::pair(112, false));
}

TEST_CASE_FIXTURE(Cached, "a change is seen however the directive is spelt, cached or live") {
  source.source = "#include <given.h>\n__global__ void k(int* x) { *x = INNER; }";
  pl::write_file(scratch.path("by_macro.h"), "#define NAME <inner.h>\n#include NAME");
  for (const char* directive : {"%:include <inner.h>", "#inc\\\nlude <in\\\r\nner.h>",
                                "/**/ #\f/*\n*/ include/**/<inner.h>", "#include <by_macro.h>",
                                "#define TEXT(x) #x\n#include TEXT(inner.h)"}) {
    CAPTURE(directive);
    source.headers["given.h"] = directive;
    write_header("#define INNER 1");
    const pl::Kernel live = rt.device(0).compile(source);
    write_header("#define INNER 2");
    CHECK(run() == std::pair(2, false));
  }
}

TEST_CASE_FIXTURE(Cached,
                  "a file that appears is seen: earlier or later on the path, or by a test") {
  const pl::ScratchDirectory before;
  const pl::ScratchDirectory after;
  source.include_paths = {before.path(""), scratch.path(""), after.path("")};
  source.source.insert(0, R"(
    #define JOIN(a, b) a##b
    #define HAS_OPTIONAL() JOIN(__has_, include)(<optional.h>)
    #if HAS_OPTIONAL()
    #undef DEFINED
    #define DEFINED 200
    #endif
  )");
  CHECK(run() == std::pair(111, false));
  CHECK(run() == std::pair(111, true));
  pl::write_file(after.path("optional.h"), "");
  CHECK(run() == std::pair(211, false));
  pl::write_file(before.path("outer.h"), "#include_next <outer.h>\n#undef INNER\n#define INNER 3");
  CHECK(run() == std::pair(213, false));
  write_header("#error edited");
  CHECK_FAILS(run(), compile_failed, "edited");
}

TEST_CASE_FIXTURE(Cached,
                  "words in a comment do not turn the cache off, and CPATH is not searched") {
  source.source += "  // no #include needed, __TIMER";
  CHECK(run() == std::pair(111, false));
  CHECK(run() == std::pair(111, true));
  const Setting path("CPATH", scratch.path("").c_str());
  source.include_paths.clear();
  CHECK_FAILS(run(), compile_failed, "outer.h");
}

TEST_CASE_FIXTURE(Cached, "one kernel never runs two versions of a header") {
  const Pair pair;
  if (pair.a.info().architecture == pair.b.info().architecture)
    return skip("it needs two architectures");
  const pl::Kernel kernel = pair.a.compile(source);
  source.defines["HEADER"] = "<outer.h>";
  source.source.replace(9, 9, "HEADER");
  const pl::Kernel by_macro = pair.a.compile(source);
  write_header("#define INNER 2");
  for (const pl::Kernel& each : {kernel, by_macro})
    CHECK_FAILS(pair.b.launch(each, {}, pair.b.allocate(4)), compile_failed, "has changed");
}

TEST_CASE_FIXTURE(Cached,
                  "a kernel whose includes cannot be told is compiled for all devices at once") {
  const pl::Runtime both({.devices = rig().devices, .cache_dir = ""});
  source.source.replace(0, 18,
                        "#define JOIN(a, b) a##b\n#define NAME <outer.h>\n#include JOIN(NA, ME)");
  const pl::Kernel kernel = both.device(0).compile(source);
  write_header("#define INNER 2");
  const pl::Buffer x = both.device(1).allocate(4);
  x.device().launch(kernel, {}, x);
  CHECK(download<int>(x) == std::vector{111});
}

TEST_CASE_FIXTURE(Cached, "a damaged entry costs a recompile and a warning, and is replaced") {
  CHECK(run() == std::pair(111, false));
  for (const auto& entry : std::filesystem::directory_iterator(scratch.path("cache/of kernels"))) {
    std::string bytes = pl::read_file(entry.path());
    bytes[bytes.size() / 2] ^= 1;
    pl::write_file(entry.path(), bytes);
  }
  const Setting level("PEERLANE_LOG", "warning");
  CHECK(stderr_of([&] { CHECK(run() == std::pair(111, false)); }).find("damaged") !=
        std::string::npos);
  CHECK(run() == std::pair(111, true));
}

TEST_CASE("dynamic shared memory up to the limit, on each device, with the cache cold and warm") {
  const pl::ScratchDirectory scratch;
  for (const bool warm : {false, true}) {
    const pl::Runtime rt({.devices = rig().devices, .cache_dir = scratch.path("")});
    const pl::Kernel kernel =
        rt.device(0).compile({.source = R"(__global__ void k(char* x, size_t last) {
      extern __shared__ volatile char bytes[];
      bytes[last] = char(last);
      *x = bytes[last];
    })",
                              .entry = "k"});
    for (std::size_t i = 0; i < rt.device_count(); ++i) {
      const pl::Device device = rt.device(i);
      const pl::Buffer x = device.allocate(1);
      const std::uint64_t most = device.info().max_shared_bytes;
      for (const std::uint64_t bytes : {48 * kib, 48 * kib + 1, most}) {
        device.launch(kernel, {.shared_bytes = bytes}, pl::out(x), bytes - 1);
        CHECK(download<char>(x)[0] == static_cast<char>(bytes - 1));
      }
      CHECK_FAILS(device.launch(kernel, {.shared_bytes = most + 1}, x, most), invalid_argument,
                  std::to_string(most), std::to_string(most + 1));
    }
    CHECK((rt.stats().compiles == 0) == warm);
  }
}

}  // namespace
