// Spans, tensors and the checked mode.
#include <numeric>

#include "api/handles.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/kernels.hpp"
#include "tests/support/rig.hpp"

namespace {

using namespace test;

const std::string arguments_text = R"(
  #include <peerlane/arguments.cuh>
  using peerlane::Span;
  using peerlane::TensorSpan;
  template <class Index>
  __global__ void reverse(char, Span<const int, Index> from, Span<int, Index> to) {
    for (Index i = threadIdx.x; i < to.size(); i += blockDim.x) to[i] = from[from.size() - 1 - i];
  }
  template <class Index>
  __global__ void flatten(TensorSpan<const int, 2, Index> from, Span<int> to) {
    for (Index i = 0; i < from.size(); ++i) to[i] = from(i / from.shape(1), i % from.shape(1));
    to[from.size()] = from.stride(0);
  }
  __global__ void poke(Span<int, int> x, long long at) { x[at] = 7; x[0] += 100; }
  __global__ void poke_cell(int, TensorSpan<int, 2> x, int row, int column) { x(row, column) = 7; }
  __global__ void fixed(const __grid_constant__ int4 values, int* to) { *to = (&values.x)[threadIdx.x + 2]; })";

struct Kernels : Pair {
  explicit Kernels(bool checked = false)
      : k(a.compile({.source = arguments_text, .checked = checked},
                    {"reverse<int>", "reverse<long long>", "flatten<int>", "flatten<long long>",
                     "poke", "poke_cell", "fixed"})) {}

  pl::Buffer counting(std::size_t count) {
    std::vector<int> values(count);
    std::iota(values.begin(), values.end(), 0);
    return upload(a, values);
  }

  std::vector<pl::Kernel> k;
};

TEST_CASE("spans and tensors carry their lengths and strides, checked or not") {
  for (const bool checked : {false, true}) {
    Kernels on(checked);
    const pl::Buffer x = on.counting(12);
    const pl::Buffer y = on.a.allocate(7 * 4);
    for (const std::size_t wide : {0U, 1U}) {
      on.a.launch(on.k[wide], {.block = 3}, 'c', pl::in(x.slice(4, 40)), pl::out(y));
      CHECK(download<int>(y) == std::vector{10, 9, 8, 7, 6, 5, 4});
      // Of a 3 x 4 matrix, the columns 3 and 2 as rows.
      on.a.launch(on.k[2 + wide], {}, pl::in(pl::tensor(x, {2, 3}, {-4, 16}, 4, 12)), pl::out(y));
      CHECK(download<int>(y) == std::vector{3, 7, 11, 2, 6, 10, -1});
      const std::vector values{1, 2, 3, 4, 5, 6};
      const pl::Tensor pitched =
          on.a.allocate_tensors({{{2, 3}, 4, true, std::as_bytes(std::span(values))}})[0];
      on.a.launch(on.k[2 + wide], {}, pitched, y);
      CHECK(download<int>(y) == std::vector{1, 2, 3, 4, 5, 6, 64});
      on.a.launch(on.k[wide], {}, 'c', on.a.allocate(0), on.a.allocate(0)).get();
    }
    struct alignas(16) {
      std::array<int, 4> values{1, 2, 3, 4};
    } const constant;
    on.a.launch(on.k[6], {}, constant, y);
    CHECK(download<int>(y)[0] == 3);
  }
}

TEST_CASE_FIXTURE(Kernels, "a tensor is ordered by the bytes of its view") {
  const pl::Buffer x = counting(4);
  const pl::Transfer odd = a.receive(1, x.strided({2}, {8}, 4, 4));
  a.launch(k[5], {}, 0, pl::tensor(x, {2, 1}, {8, 4}, 4), 1, 0).get();
  const auto held = a.launch(k[5], {}, 0, pl::tensor(x, {2, 1}, {8, 4}, 4, 4), 0, 0);
  CHECK_FALSE(held.wait_for(a_while));
  b.send(1, upload(b, std::vector{5, 6}));
  CHECK(download<int>(x) == std::vector{0, 7, 7, 6});
}

TEST_CASE_FIXTURE(Kernels, "an argument that is not the kernel's span or tensor is refused") {
  const pl::Buffer x = counting(12);
  const pl::Tensor matrix = pl::tensor(x, {3, 4}, {16, 4}, 4);
  CHECK_FAILS(a.launch(k[0], {}, 'c', x.slice(0, 6), x), invalid_argument, "argument 2", "6 bytes",
              "of 4");
  CHECK_FAILS(a.launch(k[0], {}, 'c', x, x.slice(2, 8)), invalid_argument, "argument 3",
              "multiple of 4");
  CHECK_FAILS(a.launch(k[0], {}, 'c', x.address(), x), invalid_argument, "pass a Buffer");
  CHECK_FAILS(a.launch(k[0], {}, 'c', matrix, x), invalid_argument, "Span", "a Tensor");
  CHECK_FAILS(a.launch(k[6], {}, matrix, x), invalid_argument, "argument 1", ".storage");
  CHECK_FAILS(a.launch(k[2], {}, x, x), invalid_argument, "2 dimensions", "pl::tensor");
  CHECK_FAILS(a.launch(k[2], {}, pl::tensor(x, {12}, {4}, 4), x), invalid_argument, "not of 1");
  CHECK_FAILS(a.launch(k[2], {}, pl::tensor(x, {3, 4}, {16, 2}, 2), x), invalid_argument,
              "24 bytes", "48");
  CHECK_FAILS(a.launch(k[2], {}, pl::tensor(x, {2, 1}, {6, 4}, 4), x), invalid_argument,
              "stride is 6");
  CHECK_FAILS(a.launch(k[2], {}, pl::in(pl::tensor(x, {1U << 16, 1U << 15}, {0, 0}, 4)), x),
              invalid_argument, "2147483648", "64-bit");
  pl::Tensor edited = matrix;
  edited.strides[0] = 32;
  CHECK_FAILS(a.launch(k[2], {}, edited, x), invalid_argument, "80", "48");
}

TEST_CASE_FIXTURE(Pair, "an array of other scalars than the kernel's is refused") {
  using pl::detail::Element;
  const std::vector<std::string> entries{
      "pointer<float>", "span<float>",         "tensor<float>",          "pointer<int>",
      "pointer<bool>",  "span<__half>",        "pointer<__nv_bfloat16>", "pointer<void>",
      "pointer<char>",  "span<unsigned char>", "span<float2>",           "pointer<Color>",
      "pointer<float*>"};
  const std::vector<pl::Kernel> k = a.compile({.source = R"(
    #include <peerlane/arguments.cuh>
    struct __half { unsigned short bits; };
    struct __nv_bfloat16;
    enum Color : int {};
    template <class T> __global__ void pointer(int, const T* __restrict__) {}
    template <class T> __global__ void span(int, peerlane::Span<const T>) {}
    template <class T> __global__ void tensor(int, peerlane::TensorSpan<T, 1>) {})"},
                                              entries);
  const pl::Buffer x = a.allocate(16);
  const pl::Tensor row = pl::tensor(x, {4}, {4}, 4);
  const auto launch = [&](std::size_t entry, Element element) {
    const int first = 0;
    std::array arguments{pl::detail::argument(first),
                         entry == 2 ? pl::detail::argument(row) : pl::detail::argument(x)};
    arguments[1].element = element;
    pl::detail::Handles::launch(a, k[entry], nullptr, {}, arguments).get();
  };
  constexpr Element float64{Element::floating, 8};
  constexpr Element float16{Element::floating, 2};
  constexpr Element bfloat16{Element::bfloat, 2};
  for (const std::size_t entry : {0U, 1U, 2U}) {
    CAPTURE(entries[entry]);
    for (const Element same :
         {Element{Element::floating, 4}, Element{}, Element{Element::unsigned_integer, 1}})
      CHECK_NOTHROW(launch(entry, same));
    CHECK_FAILS(launch(entry, float64), invalid_argument, "argument 2", "of float64",
                "takes float32");
    CHECK_FAILS(launch(entry, {Element::signed_integer, 4}), invalid_argument, "int32", "float32");
  }
  CHECK_NOTHROW(launch(3, {Element::unsigned_integer, 4}));
  CHECK_FAILS(launch(3, {Element::signed_integer, 8}), invalid_argument, "int64", "int32");
  CHECK_NOTHROW(launch(4, {Element::boolean, 1}));
  CHECK_FAILS(launch(4, {Element::signed_integer, 1}), invalid_argument, "int8", "bool");
  CHECK_NOTHROW(launch(5, float16));
  CHECK_FAILS(launch(5, bfloat16), invalid_argument, "of bfloat16", "takes float16");
  CHECK_NOTHROW(launch(6, bfloat16));
  CHECK_FAILS(launch(6, float16), invalid_argument, "of float16", "takes bfloat16");
  for (std::size_t entry = 7; entry < entries.size(); ++entry) {
    CAPTURE(entries[entry]);
    CHECK_NOTHROW(launch(entry, float64));
  }
}

TEST_CASE("checked mode drops an access out of range and fails that launch alone") {
  Kernels on(true);
  const pl::Buffer all = on.counting(8);
  const pl::Buffer x = all.slice(8, 16);
  const pl::Buffer copy = on.a.allocate(16);
  for (const long long at : {4LL, -1LL, 1LL << 32}) {
    const auto stray = on.a.launch(on.k[4], {}, x, at);
    const auto reader = on.a.launch(on.k[0], {}, 'c', pl::in(x), pl::out(copy));
    CHECK_FAILS(stray.get(), invalid_argument, "poke", "index " + std::to_string(at), "argument 1",
                "length is 4");
    CHECK_FAILS(reader.get(), dependency_failed, "poke");
    x.clear_failure();
  }
  const pl::Tensor cells = pl::tensor(x, {2, 2}, {8, 4}, 4);
  CHECK_FAILS(on.a.launch(on.k[5], {.grid = 4, .block = 64}, 0, cells, 0, 2).get(),
              invalid_argument, "index 2", "dimension 1 of argument 2", "length is 2");
  x.clear_failure();
  on.a.launch(on.k[4], {}, x, 3LL).get();
  CHECK(download<int>(all) == std::vector{0, 1, 402, 3, 4, 7, 6, 7});
}

}  // namespace
