// What only `host` devices do.
#include <sys/mman.h>

#include "backend/host/dynamic_shared.hpp"
#include "tests/support/checks.hpp"

namespace {

struct Host {
  [[nodiscard]] pl::Kernel compile(const std::string& body, const std::string& before = "") const {
    return device.compile(
        {.source = before + "\n__global__ void k(int* x) {\n" + body + "\n}", .entry = "k"});
  }

  pl::Runtime rt{{.devices = {"host"}, .cache_dir = ""}};
  pl::Device device = rt.device(0);
};

TEST_CASE("only declarations of dynamic shared memory are rewritten") {
  using peerlane::backend::host::bind_dynamic_shared;
  CHECK(bind_dynamic_shared("extern __shared__ T<a, b> x[ ][4],\n y[];") ==
        "static __shared__ T<a, b> (&x)[ ][4] = __peerlane::DynamicShared{},\n (&y)[] = "
        "__peerlane::DynamicShared{};");
  for (const char* same : {"// extern __shared__ int x[];\n", "/* extern __shared__ int x[]; */",
                           R"(f("\" extern __shared__ int x[];", '"', 1'000);)",
                           "R\"a(\" extern __shared__ int x[];)a\"",
                           "extern int x[]; __shared__ int y[4];", "\"unfinished\\", "R\""}) {
    CHECK(bind_dynamic_shared(same) == same);
  }
}

TEST_CASE_FIXTURE(Host, "what the host does not support is a clear compile error") {
  CHECK_FAILS(compile("asm volatile(\"exit;\");"), compile_failed, "do not support inline PTX",
              "asm volatile");
  CHECK_FAILS(compile("*x = __activemask();"), compile_failed, "do not support __activemask");
  CHECK_FAILS(compile("", "__managed__ int m;"), compile_failed, "do not support __managed__");
  CHECK_FAILS(compile("", "#include <cuda_fp16.h>"), compile_failed, "cuda_fp16.h",
              "docs/kernels.md");
  CHECK_FAILS(compile("*x = tex1Dfetch<int>(0, 0);"), compile_failed, "tex1Dfetch", "subset");
  CHECK_FAILS(compile("f();", "__device__ void f();"), compile_failed, "undefined");
  CHECK_FAILS(compile("volatile int big[100000]; big[*x] = 1; *x = big[5];"), compile_failed,
              "frame size");
}

TEST_CASE("what would hang or corrupt a block faults instead") {
  const auto run = [](const std::string& body) {
    const Host host;
    host.device.launch(host.compile(body), {.grid = 3, .block = 64}, nullptr).get();
  };
  const test::Setting quiet("PEERLANE_LOG", "off");
  CHECK_FAILS(run("if (threadIdx.x % 2) __syncthreads(); else __syncwarp();"), device_lost,
              "different barriers");
  CHECK_FAILS(run("__syncwarp(1);"), device_lost, "mask");
  CHECK_FAILS(run("__syncthreads(); assert(threadIdx.x != 9);"), device_lost, "threadIdx.x != 9");
  CHECK_FAILS(run("__shared__ volatile int s; s = 7 / int(threadIdx.x);"), device_lost, "by zero");
  CHECK_NOTHROW(run("if (threadIdx.x < 20) return; __syncthreads();"));
}

TEST_CASE_FIXTURE(Host, "a missing compiler or scratch directory says what to set") {
  {
    const test::Setting compiler("PEERLANE_HOST_CXX", "no-such-compiler");
    CHECK_FAILS(compile(""), unavailable, "no-such-compiler", "PEERLANE_HOST_CXX");
  }
  const test::Setting scratch("TMPDIR", "/no/such/directory");
  CHECK_FAILS(compile(""), unavailable, "TMPDIR");
}

TEST_CASE_FIXTURE(
    Host, "the caller's memory is wrapped in place, and keeps a mark while any wrap lives") {
  std::array<unsigned, 4> values{};
  pl::Buffer first = device.wrap(values.data(), 12);
  pl::Buffer second = device.wrap(&values[2], 8);
  device.fill(second, 7U, {.stream = nullptr}).wait_on(nullptr);
  CHECK(values == std::array{0U, 0U, 7U, 7U});

  device.receive(1, first, {.timeout = 1ms});
  first = {};
  CHECK_FAILS(device.read(second).get(), dependency_failed);
  CHECK_NOTHROW(device.read(device.wrap(values.data(), 8)).get());
  second = {};
  CHECK_NOTHROW(device.read(device.wrap(values.data(), 16)).get());
}

TEST_CASE_FIXTURE(Host, "memory and streams that are not the host's are refused") {
  void* const forbidden = mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK_FAILS(device.wrap(forbidden, 16), invalid_argument, "not all host memory");
  CHECK_FAILS(device.read(device.allocate(1), {.stream = forbidden}), invalid_argument,
              "CUDA stream");
  munmap(forbidden, 4096);
}

}  // namespace
