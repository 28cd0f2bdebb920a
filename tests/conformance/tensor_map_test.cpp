// The constraints of tensor maps, and their order and lifetime as arguments.
#include "tests/support/checks.hpp"
#include "tests/support/rig.hpp"

namespace {

using namespace test;
using Spec = pl::TensorMapSpec;
using enum pl::MapType;

Spec tile() { return {.shape = {4, 8, 64}, .format = pl::Tiled{{1, 8, 8}}}; }
Spec image() { return {.shape = {2, 4, 4, 64}, .format = pl::Im2col{{0, 0}, {0, 0}, 8, 16}}; }
Spec wide() {
  return {.shape = {2, 16, 64},
          .format = pl::WideIm2col{0, 0, 16, 16},
          .swizzle = pl::Swizzle::bytes64};
}

TEST_CASE_FIXTURE(Pair, "each broken constraint of a tensor map is named") {
  const pl::Buffer x = a.allocate(8192);
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define REFUSED(start, change, ...)                                 \
  {                                                                 \
    Spec s = start;                                                 \
    change;                                                         \
    CHECK_FAILS(a.tensor_map(x, s), invalid_argument, __VA_ARGS__); \
  }
  const auto box = [](Spec & s) -> auto& { return std::get<pl::Tiled>(s.format).box; };
  const auto pixels = [](Spec & s) -> auto& { return std::get<pl::Im2col>(s.format); };
  const auto row = [](Spec & s) -> auto& { return std::get<pl::WideIm2col>(s.format); };
  REFUSED(tile(), s.shape.clear(), "rank is 0", "1 to 5");
  REFUSED(tile(), s.shape.resize(6, 1), "rank is 6");
  REFUSED(tile(), s.shape[1] = 0, "shape[1] is 0");
  REFUSED(tile(), s.shape[0] = (1UL << 32) + 1, "shape[0]", "4294967296");
  REFUSED(tile(), s.shape[0] = 5, "10240", "8192");
  REFUSED(tile(), s.shape.assign(5, 1UL << 32), "strides[0]");
  REFUSED(tile(), s.shape[2] = 62, "strides[1] is 248", "16");
  REFUSED(tile(), s.strides.assign(3, 256), "strides has 3", "give 2");
  REFUSED(tile(), s.strides.assign(2, -256), "strides[0] is -256");
  REFUSED(tile(), s.strides.assign(2, 1L << 40), "strides[0]", "1099511627775");
  REFUSED(tile(), box(s).pop_back(), "box has 2", "give 3");
  REFUSED(tile(), box(s)[0] = 257, "box[0] is 257", "256");
  REFUSED(tile(), box(s)[1] = 0, "box[1] is 0");
  REFUSED(tile(), box(s)[2] = 6, "6 elements", "multiple of 4");
  REFUSED(tile(), (box(s)[2] = 12, s.swizzle = pl::Swizzle::bytes32), "48 bytes", "at most 32");
  REFUSED(tile(), s.element_strides.assign(3, 9), "element_strides[0] is 9", "8");
  REFUSED(tile(), s.element_strides.assign(3, 2), "innermost element stride");
  REFUSED(tile(), s.swizzle = static_cast<pl::Swizzle>(48), "swizzle is 48");
  REFUSED(tile(), s.l2_promotion = static_cast<pl::L2Promotion>(32), "l2_promotion is 32");
  REFUSED(tile(), s.type = static_cast<pl::MapType>(99), "type is 99");
  REFUSED(tile(), s.interleave = pl::Interleave::bytes32, "interleave of 32");
  REFUSED(tile(), (s.interleave = pl::Interleave::bytes16, s.shape.pop_back()), "rank is 2",
          "3 to 5");
  REFUSED(tile(), (s.type = i32, s.fill = pl::OutOfBounds::nan), "NaN");
  REFUSED(tile(), (s.type = fp8, s.fill = pl::OutOfBounds::nan), "NaN");
  REFUSED(tile(), (s.type = packed_fp4, s.shape[2] = 63), "63", "even");
  REFUSED(tile(), s.type = packed_fp4, "multiple of 32");
  REFUSED(image(), s.shape.resize(2), "rank is 2");
  REFUSED(image(), pixels(s).lower_corner.pop_back(), "lower_corner has 1");
  REFUSED(image(), pixels(s).lower_corner[1] = -129, "-128 to 127");
  REFUSED(image(), (s.shape.assign(5, 4), pixels(s).lower_corner.assign(3, 16)), "-16 to 15");
  REFUSED(image(), pixels(s).upper_corner[0] = 128, "upper_corner[0] is 128");
  REFUSED(image(), pixels(s).upper_corner[0] = -4, "no box");
  REFUSED(image(), pixels(s).channels = 260, "channels is 260", "256");
  REFUSED(image(), pixels(s).pixels = 1025, "pixels is 1025", "1024");
  REFUSED(wide(), s.swizzle = pl::Swizzle::none, "64, 128");
  REFUSED(wide(), row(s).channels = 32, "128 bytes", "at most 64");
  REFUSED(wide(), row(s).lower_corner = 16, "no box");
  REFUSED(wide(), row(s).upper_corner = 32768, "32767");
  REFUSED(wide(), row(s).pixels = 0, "pixels is 0");
  CHECK_FAILS(a.tensor_map(a.allocate(9000).slice(8, 8192), tile()), invalid_argument,
              "multiple of 16");
  CHECK_FAILS(a.tensor_map(x.strided({2}, {32}, 16), tile()), invalid_argument, "parent");
  CHECK_FAILS(a.tensor_map(b.allocate(8192), tile()), invalid_argument, "device 1");
}

TEST_CASE_FIXTURE(Pair, "a valid tensor map is encoded, or the device is said to lack it") {
  const pl::Buffer x = a.allocate(8192);
  const pl::Features features = a.info().features;
  Spec interleaved = tile();
  interleaved.interleave = pl::Interleave::bytes16;
  interleaved.shape = {2, 2, 8};
  Spec by_32 = interleaved;
  by_32.interleave = pl::Interleave::bytes32;
  by_32.swizzle = pl::Swizzle::bytes32;
  for (const Spec& spec : {tile(), image(), wide(), interleaved, by_32,
                           Spec{.shape = {2048}, .format = pl::Tiled{{4}}}}) {
    if (spec.format.index() == 2 ? features.wide_tensor_maps : features.tensor_maps) {
      CHECK(a.tensor_map(x, spec).encoded() != pl::TensorMap().encoded());
    } else {
      CHECK_FAILS(a.tensor_map(x, spec), unavailable, a.info().architecture, "or later");
    }
  }
}

TEST_CASE_FIXTURE(Pair, "a tensor map is ordered and kept alive like its buffer") {
  if (!a.info().features.tensor_maps) return skip("it needs tensor maps");
  const pl::Kernel take = a.compile({.source = R"(
    #include <peerlane/arguments.cuh>
    __global__ void take(const __grid_constant__ peerlane::TensorMap map) {})",
                                     .entry = "take"});
  CHECK_FAILS(a.launch(take, {}, pl::TensorMap()), invalid_argument, "empty");
  const pl::Buffer source = b.allocate(8192);
  const std::uint64_t before = a.memory_usage().device.bytes_in_use;
  std::optional map = a.tensor_map(a.allocate(8192), tile());
  const pl::Transfer late = a.receive(1, map->buffer());
  const auto reader = a.launch(take, {}, pl::in(*map));
  const auto writer = a.launch(take, {}, pl::out(*map));
  map.reset();
  CHECK_FALSE(writer.wait_for(a_while));
  CHECK(a.memory_usage().device.bytes_in_use == before + 8192);
  late.cancel();
  CHECK_FAILS(reader.get(), dependency_failed, "cancelled");
  writer.get();
  CHECK(a.memory_usage().device.bytes_in_use == before);
}

}  // namespace
