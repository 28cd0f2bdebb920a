// What only a real GPU shows: that launch attributes, tensor cores and tensor maps take effect.
#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <numeric>

#include "tests/support/checks.hpp"
#include "tests/support/gpu_kernels.hpp"
#include "tests/support/rig.hpp"

namespace {

using namespace test;

struct Hopper : Pair {
  /// In the order of `entries`; empty, with a word on why, where they cannot run.
  std::vector<pl::Kernel> kernels(const std::vector<std::string>& entries) {
    if (a.info().features.tensor_maps) return a.compile({.source = gpu_kernel_text}, entries);
    skip("it needs sm_90 or later");
    return {};
  }

  /// Word `i` holds `i + 1`.
  pl::Buffer counting(std::size_t words) {
    std::vector<unsigned> values(words);
    std::iota(values.begin(), values.end(), 1U);
    return upload(a, values);
  }
};

TEST_SUITE_BEGIN("features");

TEST_CASE_FIXTURE(Hopper, "the blocks of a cluster read each other's shared memory") {
  const auto k = kernels({"neighbour", "paired"});
  if (k.empty()) return;
  const pl::Buffer out = a.allocate(32 * 4);
  const auto next_in = [](unsigned size) {
    std::vector<unsigned> expected(32);
    for (unsigned i = 0; i < 32; ++i) expected[i] = i / size * size + (i + 1) % size;
    return expected;
  };
  for (const unsigned size : {4U, 16U}) {
    a.launch(k[0], {.grid = 32, .cluster = size}, pl::out(out));
    CHECK(download<unsigned>(out) == next_in(size));
  }
  a.launch(k[0], {.grid = {2, 16}, .cluster = {2, 4}, .cooperative = true}, pl::out(out));
  CHECK(download<unsigned>(out) == next_in(8));
  a.launch(k[1], {.grid = 32}, pl::out(out));
  CHECK(download<unsigned>(out) == next_in(2));
  CHECK_FAILS(a.launch(k[1], {.grid = 3}, out), invalid_argument, "3 x 1 x 1", "2 x 1 x 1");
  CHECK_FAILS(a.launch(k[1], {.grid = 4, .cluster = 4}, out), invalid_argument,
              "declares 2 x 1 x 1");
}

TEST_CASE_FIXTURE(Hopper, "a cooperative grid that fills the GPU passes its barrier") {
  const auto k = kernels({"census"});
  if (k.empty()) return;
  const unsigned blocks = a.info().multiprocessors;
  const pl::Buffer out = a.allocate(blocks * 4);
  a.launch(k[0], {.grid = blocks, .block = 1024, .cooperative = true}, upload(a, std::vector{0U}),
           pl::out(out));
  CHECK(download<unsigned>(out) == std::vector(blocks, blocks));
}

TEST_CASE_FIXTURE(Hopper, "only a programmatic launch begins before the one ahead has ended") {
  const auto k = kernels({"primary", "secondary"});
  if (k.empty()) return;
  for (const bool programmatic : {false, true}) {
    unsigned overlaps = 0;
    for (int round = 0; round < 10; ++round) {
      const pl::Buffer x = upload(a, std::vector{0U, 0U, 0U});
      a.sync();
      a.launch(k[0], {}, x);
      a.launch(k[1], {.programmatic = programmatic}, x);
      const auto seen = download<unsigned>(x);
      CHECK((seen[1] >= 10 && seen[2] == seen[1]));
      overlaps += seen[1] - 10;
    }
    CHECK((overlaps > 0) == programmatic);
  }
}

TEST_CASE_FIXTURE(Hopper, "each matrix product that info() lists gives the right result") {
  const std::vector<pl::MatrixProduct> products = a.info().features.wmma;
  std::vector<std::string> entries;
  entries.reserve(products.size());
  for (const pl::MatrixProduct& each : products) {
    entries.push_back(fmt::format(
        "product<{}, {}, {}, {}>", each.input == pl::DataType::f16 ? "__half" : "__nv_bfloat16",
        each.accumulator == pl::DataType::f16 ? "__half" : "float", each.m, each.n));
  }
  const auto k = kernels(entries);
  const pl::Buffer out = a.allocate(256 * 4);
  for (std::size_t which = 0; which < k.size(); ++which) {
    const unsigned n = products[which].n;
    std::vector<float> expected(256);
    for (unsigned i = 0; i < 256 * 16; ++i) {
      const unsigned cell = i / 16;
      expected[cell] +=
          static_cast<float>((cell / n * 16 + i % 16) % 5 * ((i % 16 * n + cell % n) % 3));
    }
    a.launch(k[which], {.block = 32}, pl::out(out));
    CHECK(download<float>(out) == expected);
  }
}

TEST_CASE_FIXTURE(Hopper, "a tiled map loads its box, with steps, swizzles and both fills") {
  const auto k = kernels({"tiled"});
  if (k.empty()) return;
  for (const unsigned span : {0U, 32U, 64U, 128U}) {
    const unsigned width = span == 0 ? 12 : span / 4;
    const unsigned step = span == 64 ? 2 : 1;
    const bool nan = span == 32;
    // Rows of 36 words in a pitch of 40. The box hangs over the last rows and the last columns.
    const pl::TensorMap map = a.tensor_map(
        counting(20 * 40), {.type = nan ? pl::MapType::f32 : pl::MapType::u32,
                            .shape = {20, 36},
                            .strides = {160},
                            .format = pl::Tiled{{8 * step, width}},
                            .element_strides = {step, 1},
                            .swizzle = static_cast<pl::Swizzle>(span),
                            .l2_promotion = static_cast<pl::L2Promotion>(2 * span),
                            .fill = nan ? pl::OutOfBounds::nan : pl::OutOfBounds::zero});
    const pl::Buffer out = a.allocate(8 * width * 4);
    a.launch(k[0], {}, 'x', pl::in(map), 14, 32, pl::out(out));
    const auto tile = download<unsigned>(out);
    unsigned wrong = 0;
    for (unsigned i = 0; i < tile.size(); ++i) {
      const unsigned row = 14 + i / width * step;
      const unsigned column = 32 + i % width;
      // A swizzle flips the 16-byte chunk by the number of the 128-byte line.
      const unsigned got = tile[span == 0 ? i : i ^ (i / 32 % (span / 16) * 4)];
      const bool right = row < 20 && column < 36 ? got == row * 40 + column + 1
                         : nan                   ? std::isnan(std::bit_cast<float>(got))
                                                 : got == 0;
      wrong += right ? 0 : 1;
    }
    CAPTURE(span);
    CHECK(wrong == 0);
  }
}

TEST_CASE_FIXTURE(Hopper, "a tiled map counts in elements of its type") {
  const auto k = kernels({"tiled"});
  if (k.empty()) return;
  using enum pl::MapType;
  const std::vector<std::pair<pl::MapType, unsigned>> types = {
      {u8, 1},   {i8, 1},  {fp4, 1}, {fp6, 1}, {fp8, 1},  {u16, 2}, {i16, 2}, {f16, 2},
      {bf16, 2}, {u32, 4}, {i32, 4}, {f32, 4}, {tf32, 4}, {u64, 8}, {i64, 8}, {f64, 8}};
  std::vector<float> values(32);  // Small whole numbers survive the rounding to tf32.
  std::iota(values.begin(), values.end(), 0.0F);
  const pl::Buffer out = a.allocate(32);
  for (const auto& [type, bytes] : types) {
    const pl::TensorMap map = a.tensor_map(
        upload(a, values),
        {.type = type, .shape = {4, 32 / bytes}, .format = pl::Tiled{{2, 16 / bytes}}});
    a.launch(k[0], {}, 'x', map, 1, static_cast<int>(16 / bytes), pl::out(out));
    CHECK(download<float>(out) == std::vector<float>{12, 13, 14, 15, 20, 21, 22, 23});
  }
}

TEST_CASE_FIXTURE(Hopper, "an interleaved map counts its innermost dimension in slices") {
  const auto k = kernels({"sliced"});
  if (k.empty()) return;
  for (const unsigned bytes : {16U, 32U}) {
    pl::TensorMapSpec spec{.type = pl::MapType::u32,
                           .shape = {1, 1, 8},
                           .format = pl::Tiled{{1, 1, 4}},
                           .interleave = static_cast<pl::Interleave>(bytes),
                           .swizzle = static_cast<pl::Swizzle>(bytes / 32 * 32)};
    const pl::Buffer x = counting(2 * bytes);
    const pl::Buffer out = a.allocate(4 * bytes);
    a.launch(k[0], {}, a.tensor_map(x, spec), 6, pl::out(out));
    std::vector<unsigned> expected(bytes);
    std::iota(expected.begin(), expected.begin() + bytes / 2, 6 * bytes / 4 + 1);
    CHECK(download<unsigned>(out) == expected);
    CHECK_FAILS(a.tensor_map(x.slice(0, x.size() - 1), spec), invalid_argument, "reaches");
  }
}

TEST_CASE_FIXTURE(Hopper, "an im2col map gathers each tap of a padded 3 x 5 convolution") {
  const auto k = kernels({"im2col"});
  if (k.empty()) return;
  constexpr int height = 4;
  constexpr int width = 6;
  constexpr int pixels = 2 * height * width;
  const pl::TensorMap map = a.tensor_map(
      counting(pixels * 4),
      {.type = pl::MapType::u32,
       .shape = {2, height, width, 4},
       .format = pl::Im2col{
           .lower_corner = {-1, -2}, .upper_corner = {-1, -2}, .channels = 4, .pixels = pixels}});
  const pl::Buffer out = a.allocate(pixels * 16);
  for (int tap = 0; tap < 15; ++tap) {
    std::vector<int> expected(pixels * 4);
    for (int i = 0; i < pixels * 4; ++i) {
      const int h = i / 4 / width % height + tap / 5 - 1;
      const int w = i / 4 % width + tap % 5 - 2;
      if (h >= 0 && h < height && w >= 0 && w < width)
        expected[static_cast<std::size_t>(i)] =
            ((i / 4 / width / height * height + h) * width + w) * 4 + i % 4 + 1;
    }
    a.launch(k[0], {}, pl::in(map), -1, -2, static_cast<short>(tap / 5),
             static_cast<short>(tap % 5), pl::out(out));
    CHECK(download<int>(out) == expected);
  }
}

TEST_SUITE_END();

}  // namespace
