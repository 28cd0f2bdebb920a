// Compiling and launching, and what is refused.
#include "tests/support/rig.hpp"

namespace {

using namespace test;

TEST_CASE_FIXTURE(Pair, "a kernel runs on any device of its runtime, and on the right one") {
  const pl::Kernel number = compile(a, "number");
  const pl::Buffer x = a.allocate(12);
  const pl::Buffer y = b.allocate(12);
  a.launch(number, pl::elementwise(3), pl::out(x), 10U, std::size_t{3});
  b.launch(number, pl::elementwise(3), pl::out(y), 20U, std::size_t{3});
  CHECK(download<unsigned>(x) == std::vector{10U, 11U, 12U});
  CHECK(download<unsigned>(y) == std::vector{20U, 21U, 22U});
}

TEST_CASE_FIXTURE(Pair, "values of every size and alignment arrive") {
  struct alignas(16) Wide {
    double first;
    std::array<int, 20> rest;
  };
  const pl::Kernel kernel = a.compile({.source = "\xEF\xBB\xBF"
                                                 R"(
    struct __align__(16) Wide { double first; int rest[20]; };
    namespace ops {
    template <class T>
    __global__ void take(char c, T* out, short s, const Wide w, bool flag, T last, int* none) {
      out[0] = c; out[1] = s; out[2] = w.first; out[3] = w.rest[19]; out[4] = flag; out[5] = last;
      out[6] = none == nullptr;
    }
    })",
                                       .entry = "ops::take<double>"});
  Wide wide{0.5, {}};
  wide.rest[19] = 77;
  const pl::Buffer out = a.allocate(7 * sizeof(double));
  a.launch(kernel, {}, 'A', pl::out(out), short{-3}, wide, true, 2.25, nullptr);
  CHECK(download<double>(out) == std::vector<double>{65, -3, 0.5, 77, 1, 2.25, 1});
}

TEST_CASE_FIXTURE(Pair,
                  "a backlog of unlike kernels runs in order, each with its own shape and values") {
  const std::string source = R"(
    struct Table { unsigned values[900]; };
    __device__ void mix(unsigned* x, unsigned value) {
      if (blockIdx.x + 1 == gridDim.x && threadIdx.x + 1 == blockDim.x) *x = *x * 31 + value + gridDim.x + blockDim.x;
    }
    __global__ void plain(unsigned* x, unsigned value) { mix(x, value); }
    __global__ void tabled(Table table, unsigned* x, unsigned at) { mix(x, table.values[at % 900]); }
    __global__ void stacked(unsigned* x, unsigned value) {
      volatile unsigned deep[600];
      for (unsigned i = 0; i < 600; ++i) deep[i] = value + i;
      mix(x, deep[value % 600] - value % 600);
    }
    __global__ void shared(unsigned* x, unsigned value, unsigned last) {
      extern __shared__ unsigned words[];
      if (threadIdx.x == 0) words[last] = value;
      __syncthreads();
      mix(x, words[last]);
    })";
  const pl::Buffer x = a.allocate(4);
  for (unsigned round = 0; round < 2; ++round) {  // The second unloads the kernels of the first.
    const auto kernel = [&](const char* entry) {
      return a.compile({.source = source, .entry = entry});
    };
    const std::array kernels{kernel("plain"), kernel("tabled"), kernel("stacked"),
                             kernel("shared")};
    a.receive(1, x);
    unsigned expected = round;
    for (unsigned i = 0; i < 500; ++i) {
      pl::Shape shape{.grid = 1 + i % 3, .block = 1 + i % 70};
      std::array<unsigned, 900> table{};
      table[i] = i;
      const unsigned which = i < 40 ? 0 : i * i / 7 % 4;
      shape.shared_bytes = which == 3 ? 4 + i * 200 : 0;
      if (which == 1) a.launch(kernels[1], shape, table, x, i);
      if (which == 3) a.launch(kernels[3], shape, x, i, i * 50);
      if (which % 2 == 0) a.launch(kernels[which], shape, x, i);
      expected = expected * 31 + i + (1 + i % 3) + (1 + i % 70);
    }
    b.send(1, upload(b, std::vector{round}));
    CHECK(download<unsigned>(x) == std::vector{expected});
  }
}

TEST_CASE_FIXTURE(Pair, "an empty grid, and a kernel without arguments, are valid") {
  const pl::Buffer x = upload(a, std::vector{1U});
  a.launch(compile(a, "add"), pl::elementwise(0), x, 5U, std::size_t{1}).get();
  a.launch(a.compile({.source = "__global__ void idle() {}", .entry = "idle"}), {}).get();
  CHECK(download<unsigned>(x) == std::vector{1U});
}

TEST_CASE_FIXTURE(Pair, "a launch that does not fit its kernel is refused, and has no effect") {
  const pl::Kernel add = compile(a, "add");
  const pl::Buffer x = upload(a, std::vector{1U, 1U});
  const std::size_t n = 2;
  const pl::DeviceInfo info = a.info();

  CHECK_FAILS(a.launch(add, {}, x, 1U), invalid_argument, "launch", "takes 3", "given 2");
  CHECK_FAILS(a.launch(add, {}, x, 1U, n, n), invalid_argument, "takes 3", "given 4");
  CHECK_FAILS(a.launch(add, {}, x, 1U, 2), invalid_argument, "argument 3", "4 bytes", "of 8");
  CHECK_FAILS(a.launch(add, {}, x, 1.0F, n), invalid_argument, "argument 2", "floating-point");
  CHECK_FAILS(a.launch(add, {}, n, 1U, x), invalid_argument, "argument 3", "a pointer");
  CHECK_FAILS(a.launch(add, {}, b.allocate(8), 1U, n), invalid_argument, "argument 1", "device 1");
  CHECK_FAILS(a.launch(add, {}, pl::in(x.slice(0, 4), x), 1U, n), invalid_argument, "outside");
  CHECK_FAILS(a.launch({}, {}, x, 1U, n), invalid_argument, "Kernel is empty");
  CHECK_FAILS(a.launch(compile(Pair().a, "add"), {}, x, 1U, n), invalid_argument,
              "another runtime");

  CHECK_FAILS(a.launch(add, {.block = 0}, x, 1U, n), invalid_argument, "block");
  CHECK_FAILS(a.launch(add, {.block = {64, 32}}, x, 1U, n), invalid_argument, "2048", "1024");
  CHECK_FAILS(a.launch(add, {.grid = {1, 65536}}, x, 1U, n), invalid_argument, "65536", "65535");
  CHECK_FAILS(a.launch(add, {.grid = -1}, x, 1U, n), invalid_argument, "-1");
  CHECK_FAILS(a.launch(add, {.grid = 1UL << 32}, x, 1U, n), invalid_argument, "4294967296");
  CHECK_FAILS(a.launch(add, {.shared_bytes = info.max_shared_bytes + 1}, x, 1U, n),
              invalid_argument, std::to_string(info.max_shared_bytes));

  a.launch(add, {.shared_bytes = info.max_shared_bytes}, x, 1U, n);
  CHECK(download<unsigned>(x) == std::vector{2U, 2U});
}

TEST_CASE_FIXTURE(Pair, "a kernel that does not compile shows its log and the offending line") {
  const pl::KernelSource broken{
      .source = "// one\r\n__global__ void k(int* x) {\r\n  x[0] = missing + 1;\r\n}",
      .entry = "k",
      .name = "mine.cu"};
  CHECK_FAILS(a.compile(broken), compile_failed, "compile", "mine.cu", "3", "x[0] = missing + 1;");
  CHECK_FAILS(a.compile({.source = kernel_text, .entry = "absent"}), not_found, "'absent'");
  CHECK_FAILS(a.compile({.source = kernel_text, .entry = "add); int x = (1"}), invalid_argument);
  CHECK_FAILS(a.compile({.source = kernel_text}), invalid_argument, "entry");
  CHECK_FAILS(a.compile({.source = std::string("a\0b", 3), .entry = "k"}), invalid_argument,
              "zero byte");
  CHECK_NOTHROW(compile(a, "add"));
}

}  // namespace
