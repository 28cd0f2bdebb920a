// stencil [DEVICE...]: heat on a ring of strips, one for each device. A strip has a halo column on
// each side, and its inner columns are computed while those are under way.
#include "tools/examples/common.hpp"

namespace pl = peerlane;

namespace {

const char* const text = R"(
__global__ void diffuse(float* to, const float* from, int rows, int pitch, int first, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= rows * count) return;
  const int row = i / count, column = first + i % count;
  const auto at = [&](int r, int c) { return from[(r + rows) % rows * pitch + c]; };
  to[row * pitch + column] = (at(row - 1, column) + at(row + 1, column) + at(row, column - 1) + at(row, column + 1)) / 4;
})";

constexpr int rows = 256;
constexpr int columns_each = 64;
constexpr int steps = 50;

struct Strip {
  Strip(const pl::Device& on, int inner_columns) : device(on), width(inner_columns) {}

  [[nodiscard]] pl::Buffer columns(const pl::Buffer& grid, int first, int count) const {
    return grid.strided({rows}, {4L * (width + 2)}, 4UL * static_cast<unsigned>(count),
                        4UL * static_cast<unsigned>(first));
  }

  /// Naming just the columns that it touches lets it run before the others have arrived.
  void compute(const pl::Kernel& diffuse, int first, int count) const {
    device.launch(diffuse, pl::elementwise(static_cast<unsigned>(rows * count)),
                  pl::out(next, columns(next, first, count)),
                  pl::in(now, columns(now, first - 1, count + 2)), rows, width + 2, first, count);
  }

  pl::Device device;
  int width;
  pl::Buffer now = device.allocate(4UL * rows * static_cast<unsigned>(width + 2));
  pl::Buffer next = device.allocate(now.size());
};

/// `start` has `rows` rows, which the first `count` devices share.
pl::Bytes simulate(const pl::Runtime& rt, std::size_t count, const std::vector<float>& start) {
  const pl::Kernel diffuse = rt.device(0).compile({.source = text, .entry = "diffuse"});
  const pl::Buffer whole = rt.device(0).allocate(std::as_bytes(std::span(start)));
  const std::uint64_t row_bytes = whole.size() / rows;
  const auto share = [&](std::size_t i) {
    return whole.strided({rows}, {static_cast<std::int64_t>(row_bytes)}, row_bytes / count,
                         i * row_bytes / count);
  };
  const auto width = static_cast<int>(row_bytes / count / 4);
  std::vector<Strip> strips;
  for (std::size_t i = 0; i < count; ++i) {
    const Strip& strip = strips.emplace_back(rt.device(i), width);
    rt.copy(share(i), strip.columns(strip.now, 1, width));
  }

  for (int step = 0; step < steps; ++step) {
    for (std::size_t i = 0; i < count; ++i) {
      Strip& strip = strips[i];
      // Ids 2i and 2i + 1 are the left and the right halo of strip i.
      strip.device.receive(2 * i, strip.columns(strip.now, 0, 1));
      strip.device.receive(2 * i + 1, strip.columns(strip.now, width + 1, 1));
      strip.device.send((i + 1) % count * 2, strip.columns(strip.now, width, 1));
      strip.device.send((i + count - 1) % count * 2 + 1, strip.columns(strip.now, 1, 1));
      strip.compute(diffuse, 2, width - 2);
      strip.compute(diffuse, 1, 1);
      strip.compute(diffuse, width, 1);
      std::swap(strip.now, strip.next);
    }
  }
  for (std::size_t i = 0; i < count; ++i)
    rt.copy(strips[i].columns(strips[i].now, 1, width), share(i));
  return rt.device(0).read(whole).get();
}

}  // namespace

int main(int argc, char** argv) {
  return run_example(argc, argv, 2, [](const pl::Runtime& rt) {
    std::vector<float> start(rt.device_count() * rows * columns_each);
    for (std::size_t i = 0; i < start.size(); ++i) start[i] = static_cast<float>(i * i % 1009);
    return same(simulate(rt, rt.device_count(), start), simulate(rt, 1, start));
  });
}
