// hello [DEVICE DEVICE]: the README's example. It runs a kernel on one device, moves the result to
// another, and runs the kernel there too.
#include <peerlane/peerlane.hpp>

#include <algorithm>
#include <iostream>
#include <numeric>
#include <vector>

namespace pl = peerlane;
using namespace std::chrono_literals;

namespace {

const char* const text = R"(
__global__ void scale(float* x, float factor, size_t n) {
  size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
  if (i < n) x[i] *= factor;
})";

bool run(const std::string& first, const std::string& second) {
  const std::size_t n = 1'000'000;
  std::vector<float> input(n);
  std::iota(input.begin(), input.end(), 1.0F);

  // clang-format off
  // NOLINTBEGIN(readability-isolate-declaration)
  pl::Runtime rt({.devices = {first, second}});  // "cuda:0", "cuda:1", "host", ...
  pl::Device a = rt.device(0), b = rt.device(1);
  pl::Buffer x = a.allocate(n * sizeof(float)), y = b.allocate(x.size());
  pl::Kernel scale = a.compile({.source = text, .entry = "scale"});

  a.write(x, std::as_bytes(std::span(input)));
  a.launch(scale, pl::elementwise(n), x, 2.0F, n);
  pl::Transfer sent = a.send(7, x);                     // either half may come first
  pl::Transfer got = b.receive(7, y, {.timeout = 5s});
  b.launch(scale, pl::elementwise(n), y, 0.5F, n);      // runs once the data is there
  pl::Bytes out = b.read(y).get();                      // the only wait
  pl::Report r = got.get();                             // route, reason, bytes, time
  // NOLINTEND(readability-isolate-declaration)
  // clang-format on

  const bool right = std::equal(input.begin(), input.end(), out.as<float>().begin());
  std::cout << r.bytes << " bytes went from " << first << " to " << second << " by the route "
            << to_string(r.route) << " (" << r.reason << "), and are "
            << (right ? "right" : "WRONG") << ".\n";
  return right;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 1 && argc != 3) {
    std::cerr << "usage: hello [DEVICE DEVICE]\n";
    return 2;
  }
  try {
    if (argc == 3) return run(argv[1], argv[2]) ? 0 : 1;
    const std::vector<pl::DeviceInfo> found = pl::devices();  // The GPUs, then `host`.
    return run(found[0].name, found[found.size() > 2 ? 1 : 0].name) ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << "hello: " << error.what() << '\n';
    return 1;
  }
}
