// What `compile` takes, and what it shares.
#include <cmath>
#include <filesystem>
#include <thread>

#include "api/handles.hpp"
#include "base/files.hpp"
#include "runtime/local_service.hpp"
#include "tests/support/rig.hpp"

namespace {

using namespace test;

template <class T = int, class... Args>
T result_of(const pl::Device& device, const pl::Kernel& kernel, Args... args) {
  const pl::Buffer x = device.allocate(sizeof(T));
  device.launch(kernel, {}, pl::out(x), args...);
  return download<T>(x)[0];
}

TEST_CASE_FIXTURE(Pair, "defines, headers in memory and include paths reach the source") {
  const pl::ScratchDirectory scratch;
  pl::write_file(scratch.path("disk.cuh"), "constexpr int from_disk = 300;");
  const pl::Kernel kernel = a.compile(
      {.source = "#include \"ops/memory.cuh\"\n__global__ void k(T* x) { *x = EMPTY SUM + "
                 "from_memory(); }",
       .entry = "k",
       .defines = {{"T", "int"}, {"SUM", "sizeof(\"a, b\") + 1"}, {"EMPTY", ""}},
       .headers =
           {{"ops/memory.cuh",
             "#include <disk.cuh>\n__device__ int from_memory() { return from_disk + 20; }"}},
       .include_paths = {scratch.path("")},
       .fast_math = true,
       .line_info = true});
  CHECK(result_of(a, kernel) == 326);
  CHECK(result_of(b, kernel) == 326);
}

TEST_CASE_FIXTURE(Pair, "options that are not what they should be are refused") {
  const auto refused = [&](pl::KernelSource source) {
    source.source = kernel_text;
    source.entry = "add";
    return a.compile(source);
  };
  CHECK_FAILS(refused({.defines = {{"A B", "1"}}}), invalid_argument, "'A B'");
  CHECK_FAILS(refused({.defines = {{"A", "1\n#error"}}}), invalid_argument, "one line");
  CHECK_FAILS(refused({.headers = {{"../up.h", ""}}}), invalid_argument, "relative");
  const pl::ScratchDirectory scratch;
  CHECK_FAILS(refused({.include_paths = {scratch.path("absent")}}), not_found, "/absent");
  CHECK_FAILS(a.compile({.source = kernel_text, .entry = "add"}, {"add"}), invalid_argument,
              "only one");
  CHECK_FAILS(a.compile({.source = kernel_text}, {"add", "absent"}), not_found, "'absent'");
  if (a.info().name == "host") return;
  CHECK_FAILS(refused({.target = "sm_90 -G"}), invalid_argument, "sm_90a");
  if (a.info().architecture == "sm_90")
    CHECK_FAILS(refused({.target = "sm_80"}), invalid_argument, "sm_90");
}

TEST_CASE_FIXTURE(Pair, "INFINITY and NAN are constants") {
  const pl::Kernel kernel = a.compile({.source = "__global__ void k(float* x, int nan) { constexpr "
                                                 "float low = -INFINITY; *x = nan ? NAN : low; }",
                                       .entry = "k"});
  CHECK(result_of<float>(a, kernel, 0) == -HUGE_VALF);
  CHECK(std::isnan(result_of<float>(a, kernel, 1)));
}

TEST_CASE_FIXTURE(Pair,
                  "the entries of one source share a module, and may be templates or mangled") {
  const std::vector<pl::Kernel> kernels = a.compile({.source = R"(
    __device__ int total;
    template <int N> __global__ void add(int* x) { *x = total += N; }
    __global__ void get(int* x) { *x = total; }
    __global__ void get(float* x) { *x = total / 2.0f; })"},
                                                    {"add<2>", "_Z3addILi7EEvPi", "_Z3getPf"});
  CHECK(result_of(a, kernels[0]) == 2);
  CHECK(result_of(a, kernels[1]) == 9);
  CHECK(result_of<float>(a, kernels[2]) == 4.5);
  CHECK(result_of(b, kernels[0]) == 2);
}

TEST_CASE("threads that ask for one kernel share one compile, and one load on each device") {
  const pl::Runtime rt({.devices = rig().devices, .cache_dir = ""});
  const std::uint64_t before = rt.stats().compiles;
  std::array<pl::Kernel, 8> kernels;
  {
    std::vector<std::jthread> threads;
    threads.reserve(kernels.size());
    for (pl::Kernel& kernel : kernels) {
      threads.emplace_back([&] {
        kernel = rt.device(0).compile(
            {.source = "__device__ int n; __global__ void k(int* x) { *x = ++n; }", .entry = "k"});
      });
    }
  }
  CHECK(rt.stats().compiles == before + 1);
  for (int launches = 0; const pl::Kernel& kernel : kernels)
    CHECK(result_of(rt.device(0), kernel) == ++launches);
}

/// Compiles as a node does for its clients.
struct Clients {
  Clients() {
    std::filesystem::create_directories(open + "/sub");
    std::filesystem::create_directories(closed);
    pl::write_file(open + "/value.h", "#define VALUE 5");
    pl::write_file(secret, "#define VALUE 7");
  }

  [[nodiscard]] pl::Kernel compile(pl::backend::Unit unit) const {
    auto& hosting = static_cast<pl::runtime::Hosting&>(pl::detail::Handles::service(rt));
    return pl::detail::Handles::kernels(hosting.compile_unit(0, std::move(unit)), 1)[0];
  }

  /// The macro VALUE after `source`, which may read only `open` if it `is_confined`.
  [[nodiscard]] int value_of(pl::KernelSource source, bool is_confined = true) const {
    source.source += "\n__global__ void k(int* x) { *x = VALUE; }";
    pl::backend::Unit unit{std::move(source), {"k"}, 1};
    if (is_confined) unit.readable_folders = std::vector{open};
    return result_of(rt.device(0), compile(std::move(unit)));
  }

  pl::ScratchDirectory scratch;
  std::string open = scratch.path("open");
  std::string closed = scratch.path("opened");
  std::string secret = closed + "/secret.h";
  pl::Runtime rt{{.devices = {rig().devices[0]}, .cache_dir = scratch.path("cache")}};
};

TEST_CASE_FIXTURE(Clients, "clients share the disk cache, and no __device__ variable") {
  const pl::KernelSource source{.source = R"(
    #ifdef __PEERLANE_HOST__
    #pragma GCC visibility push(default)
    #endif
    template <class T> __device__ T count;
    __global__ void k(int* x) { *x = ++count<int>; })"};
  const std::uint64_t before = rt.stats().compiles;
  const std::array kernels{compile({source, {"k"}, 1}), compile({source, {"k"}, 2}),
                           compile({source, {"k"}, 1})};
  CHECK(rt.stats().compiles == before + 1);
  CHECK(result_of(rt.device(0), kernels[0]) == 1);
  CHECK(result_of(rt.device(0), kernels[1]) == 1);
  CHECK(result_of(rt.device(0), kernels[2]) == 2);
}

TEST_CASE_FIXTURE(Clients, "a confined client reads its own headers, and the open folders") {
  pl::write_file(open + "/sub/up.h", "#include \"../value.h\"");
  CHECK(value_of({.source = "#include <sub/up.h>", .include_paths = {open}}) == 5);
  CHECK(value_of({.source = "#define PATH \"" + secret + "\"\n#include NAME // By a macro.",
                  .name = secret,
                  .defines = {{"NAME", "\"secret.h\""}},
                  .headers = {{"secret.h", "#include \"" + open + "/value.h\""}}}) == 5);
  CHECK_FAILS(value_of({.source = "#include \"absent.h\""}), compile_failed, "absent.h");
}

TEST_CASE_FIXTURE(Clients, "a confined client reads no other file, even if the cache has it") {
  namespace fs = std::filesystem;
  const std::string quoted = '"' + secret + '"';
  const std::string include = "#include " + quoted;
  REQUIRE(value_of({.source = include}, false) == 7);
  fs::create_symlink(secret, open + "/link.h");
  fs::create_directory_symlink(closed, open + "/away");
  pl::write_file(open + "/onward.h", "#include NEXT");
  const std::string from_tmpdir = fs::relative(secret, scratch.path(".."));
  const std::vector<std::string> in_open{open};

  const std::vector<pl::KernelSource> sources{
      {.source = include},
      {.source = "#include \"" + closed + "/absent.h\""},
      {.source = "#include \"" + fs::relative(secret).string() + '"'},
      {.source = "#include \"../" + from_tmpdir + '"'},
      {.source = "#include \"secret.h\"", .name = closed + "/kernel.cu"},
      {.source = "#include <../opened/secret.h>", .include_paths = in_open},
      {.source = "#include <link.h>", .include_paths = in_open},
      {.source = "#include <away/../opened/secret.h>", .include_paths = in_open},
      {.include_paths = {closed}},
      {.include_paths = {closed + "/absent"}},
      {.include_paths = {open + "/away"}},
      {.source = "#include <own.h>", .headers = {{"own.h", include}}},
      {.source = "%:/**/inc\\\nlude_next " + quoted},
      {.source = "#inc\\ \nlude " + quoted},
      {.source = "// \\ \n" + include},
      {.source = "//\r" + include},
      {.source = "#import " + quoted},
      {.source = "#if __has_include(" + quoted + ")\n#endif"},
      {.source = "#include <onward.h>", .defines = {{"NEXT", quoted}}, .include_paths = in_open},
      {.source = "#define UP ..\n#define NAME <UP/opened/secret.h>\n#include NAME",
       .include_paths = in_open},
      {.source = "#define TEXT(x) #x\n#include TEXT(" + secret + ")"},
      {.source = "#line 1 " + quoted + "\n#include __FILE__"},
      {.source = "#include A", .defines = {{"A", "/*"}, {"B", "*/ " + quoted}}}};
  for (const pl::KernelSource& source : sources) {
    CAPTURE(source.source);
    CHECK_FAILS(value_of(source), unauthorized, "`.headers`", "`include_paths`");
  }

  // Both compilers predefine NULL, and GCC as __null.
  CHECK_FAILS(value_of({.source = "#define __null " + quoted + "\n#include NULL"}), compile_failed);
}

TEST_CASE_FIXTURE(Clients, "an error shows no line of a file that only names the source") {
  const pl::Failure failure = pl::attempt(
      [&] { (void)value_of({.source = "#line 1 \"" + secret + "\"\noops", .name = secret}); });
  REQUIRE(failure);
  CHECK(failure->code() == pl::Errc::compile_failed);
  CHECK(std::string_view(failure->what()).find("VALUE 7") == std::string::npos);
}

TEST_CASE("hooks run after each load and before each unload, which waits for queued work") {
  if (lacks("hooks")) return;
  std::vector<void*> loaded;
  std::vector<void*> unloaded;
  pl::KernelSource source{.source = kernel_text, .entry = "add"};
  source.hooks = {[&](void* module) { loaded.push_back(module); },
                  [&](void* module) { unloaded.push_back(module); }};
  {
    const Pair pair;
    const pl::Buffer x = pair.a.allocate(4);
    pair.a.receive(1, x);
    pair.a.launch(pair.a.compile(source), {}, x, 1U, std::size_t{1});
    REQUIRE(!loaded.empty());
    compile(pair.a, "number");
    CHECK(std::count(unloaded.begin(), unloaded.end(), loaded[0]) == 0);
    pair.b.send(1, upload(pair.b, std::vector{1U}));
    CHECK(download<unsigned>(x) == std::vector{2U});

    source.hooks.after_load = [](void*) { throw std::runtime_error("not today"); };
    CHECK_FAILS(pair.a.compile(source), unavailable, "not today");
  }
  CHECK(std::is_permutation(loaded.begin(), loaded.end(), unloaded.begin(), unloaded.end()));
}

TEST_CASE("each compile can be logged, with its source and options") {
  const pl::Runtime rt({.devices = rig().devices, .cache_dir = "", .log_compiles = true});
  const Setting level("PEERLANE_LOG", "error");
  const std::string log = stderr_of([&] {
    (void)rt.device(0).compile(
        {.source = "__global__ void k() {}", .entry = "k", .defines = {{"N", "3"}}});
  });
  for (const char* words : {"std=c++20", "entry k", "#define N 3", "__global__ void k() {}"})
    CHECK_MESSAGE(log.find(words) != std::string::npos, words);
}

}  // namespace
