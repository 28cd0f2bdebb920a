// `compile` of a small kernel that the disk cache has, beside the same with the cache off. Both
// include the load.
#include "base/failure.hpp"
#include "base/files.hpp"
#include "tools/bench/cases.hpp"

namespace peerlane::bench {

void run_compile(const Setup& setup) {
  const ScratchDirectory scratch;
  const std::string name = setup.from().info().name;
  const Runtime cached({.devices = {name}, .cache_dir = scratch.path("cache")});
  const Runtime uncached({.devices = {name}, .cache_dir = ""});
  const KernelSource source{
      .source = "__global__ void mark(unsigned char* x) { x[threadIdx.x] = threadIdx.x | 1; }",
      .entry = "mark"};

  Result result{.name = "cache_hit", .baseline = "compile"};
  const auto checked = [&](Samples& samples, const Device& device) {
    Kernel kernel;
    samples.add(time_of([&] { kernel = device.compile(source); }));
    const Buffer x = device.allocate(256);
    device.fill(x, 0);
    device.launch(kernel, {.block = 256}, out(x));
    for (unsigned i = 0; const unsigned char found : device.read(x).get().as<unsigned char>())
      result.wrong_bytes += found != (i++ | 1) ? 1 : 0;
  };
  std::uint64_t rounds = 0;
  repeat(setup.time_per_row, {&result}, [&] {
    checked(result.own, cached.device(0));
    checked(result.bare, uncached.device(0));
    ++rounds;
  });
  if (cached.stats().cache_hits + 1 != rounds)
    raise(Errc::unavailable, "the cache in TMPDIR did not hit each time, so there is no figure");
  setup.report(result);
}

}  // namespace peerlane::bench
