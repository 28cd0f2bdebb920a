// What the driver is told of launch attributes and tensor maps, on GPUs of several generations.
#include "tests/simulated/setup.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/kernels.hpp"

namespace {

using namespace test;

struct Generations {
  static pl::Runtime open() {
    simulate({.gpus = 3, .architectures = {80, 90, 100}});
    return pl::Runtime({.devices = {"cuda:0", "cuda:1", "cuda:2"}});
  }

  pl::Runtime rt = open();
  pl::Device ampere = rt.device(0);
  pl::Device hopper = rt.device(1);
  pl::Device blackwell = rt.device(2);
};

TEST_SUITE_BEGIN("driver");

TEST_CASE_FIXTURE(Generations, "features follow the device") {
  const pl::Features old = ampere.info().features;
  const pl::Features now = hopper.info().features;
  CHECK((old.warp_size == 32 && old.warp_reduce && old.cooperative_launch));
  CHECK_FALSE((old.clusters || old.tensor_maps || old.programmatic_launch || now.wide_tensor_maps));
  CHECK((now.clusters && now.tensor_maps && now.programmatic_launch));
  CHECK(old.wmma.size() == 9);
  CHECK(std::count(old.wmma.begin(), old.wmma.end(),
                   pl::MatrixProduct{pl::DataType::bf16, pl::DataType::f32, 32, 8, 16}) == 1);
}

TEST_CASE_FIXTURE(Generations, "launch attributes reach the driver, in a backlog too") {
  const pl::Kernel add = compile(hopper, "add");
  const std::size_t one = 1;
  const pl::Buffer x = hopper.allocate(4);
  hopper.receive(1, x);
  for (int i = 0; i < 40; ++i) hopper.launch(add, {.grid = 16, .cluster = 16}, x, 1U, one);
  for (int i = 0; i < 40; ++i) hopper.launch(add, {.cooperative = true}, x, 1U, one);
  for (int i = 0; i < 40; ++i) hopper.launch(add, {.programmatic = true}, x, 1U, one);
  const pl::Buffer y = upload(ampere, std::vector{0U});
  ampere.launch(add, {.programmatic = true}, y, 1U, one);
  CHECK_FAILS(ampere.launch(add, {.grid = 2, .cluster = 2}, y, 1U, one), invalid_argument, "sm_80");
  ampere.send(1, y);
  CHECK(download<unsigned>(x)[0] == 121);
  for (const char* attribute : {"cluster of 16", "cooperative", "programmatic"})
    CHECK(sim::call_count(attribute) == 40);
}

TEST_CASE_FIXTURE(Generations,
                  "a tensor map reaches the driver innermost first, with its options") {
  const pl::Buffer x = blackwell.allocate(mib);
  const auto told = [&](const pl::TensorMapSpec& spec) {
    return std::string(reinterpret_cast<const char*>(&blackwell.tensor_map(x, spec).encoded()[8]));
  };
  CHECK(told({.type = pl::MapType::bf16,
              .shape = {3, 5, 16},
              .strides = {512, 64},
              .format = pl::Tiled{{1, 2, 16}},
              .element_strides = {3, 2, 1},
              .interleave = pl::Interleave::bytes32,
              .swizzle = pl::Swizzle::bytes32,
              .l2_promotion = pl::L2Promotion::bytes256,
              .fill = pl::OutOfBounds::nan}) ==
        "type 9 shape 16,5,3 strides 64,512 box 16,2,1 steps 1,2,3 options 2,1,3,1");
  CHECK(
      told({.type = pl::MapType::tf32,
            .shape = {2, 3, 5, 4},
            .format = pl::Im2col{{-1, -2}, {1, 2}, 4, 9},
            .swizzle = pl::Swizzle::bytes128,
            .l2_promotion = pl::L2Promotion::bytes64}) ==
      "type 11 shape 4,5,3,2 strides 16,80,240 im2col -2,-1 2,1 9x4 steps 1,1,1,1 options 0,3,1,0");
  if (!blackwell.info().features.wide_tensor_maps) return;  // The headers are older than CUDA 12.8.
  pl::TensorMapSpec wide{.type = pl::MapType::packed_fp4,
                         .shape = {2, 9, 128},
                         .format = pl::WideIm2col{-3, 2, 128, 7},
                         .swizzle = pl::Swizzle::bytes64};
  CHECK(told(wide) ==
        "type 13 shape 128,9,2 strides 64,576 w -3 2 7x128 steps 1,1,1 options 0,2,0,0");
  wide.format = pl::WideIm2col{.channels = 64, .w128 = true};
  CHECK(told(wide) ==
        "type 13 shape 128,9,2 strides 64,576 w128 0 0 128x64 steps 1,1,1 options 0,2,0,0");
  CHECK_FAILS(hopper.tensor_map(hopper.allocate(mib), wide), unavailable, "sm_90", "sm_100");
}

TEST_SUITE_END();

}  // namespace
