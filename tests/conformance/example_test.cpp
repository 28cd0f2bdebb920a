#include <numeric>

#include "tests/support/rig.hpp"

namespace {

TEST_CASE("the README's example") {
  const std::size_t n = 1'000'003;
  std::vector<float> input(n);
  std::iota(input.begin(), input.end(), 1.0F);
  const char* text = R"(extern "C" __global__ void scale(float* x, float by, size_t n) {
    size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
    if (i < n) x[i] *= by;
  })";

  const test::Pair pair;
  const pl::Runtime& rt = pair.rt;
  const pl::Device a = rt.device(0);
  const pl::Device b = rt.device(1);
  const pl::Buffer x = a.allocate(n * sizeof(float));
  const pl::Buffer y = b.allocate(x.size());
  const pl::Kernel scale = a.compile({.source = text, .entry = "scale"});

  a.write(x, std::as_bytes(std::span(input)));
  a.launch(scale, pl::elementwise(n), x, 2.0F, n);
  const pl::Transfer sent = a.send(7, x);
  const pl::Transfer got = b.receive(7, y, {.timeout = 50s});
  b.launch(scale, pl::elementwise(n), y, 0.25F, n);
  const pl::Bytes out = b.read(y).get();

  for (float& value : input) value /= 2;
  CHECK(test::equal(out, std::as_bytes(std::span(input))));
  const pl::Report report = got.get();
  CHECK(report.route == test::rig().route.value_or(rt.route(a, b).route));
  CHECK(report.reason == rt.route(a, b).reason);
  CHECK_FALSE(report.reason.empty());
  CHECK(report.bytes == x.size());
  CHECK(report.time > 0ns);
  CHECK(sent.get().time == report.time);

  const pl::Stats stats = rt.stats();
  CHECK(stats.succeeded == 6);
  CHECK(stats.failed + stats.pending == 0);
  CHECK((report.route == pl::Route::direct ? stats.direct_bytes : stats.staged_bytes) == x.size());
}

}  // namespace
