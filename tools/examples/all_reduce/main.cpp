// all_reduce [DEVICE...]: sums a vector over a ring of devices, so that each ends with the total.
// Each device's calls are queued whole, one device after another, and nothing waits until the end.
#include "tools/examples/common.hpp"

namespace pl = peerlane;

namespace {

constexpr std::size_t count = 1'000'003;

/// The part of the ring that one of `size` devices runs. Id `rank` leads to that device.
void all_reduce(const pl::Buffer& x, std::size_t rank, std::size_t size) {
  const pl::Device device = x.device();
  const pl::Builtins ops(device);
  const auto chunk = [&](std::size_t steps_back) {
    const std::size_t i = (rank + 2 * size - steps_back) % size;
    return x.slice(count * i / size * 4, (count * (i + 1) / size - count * i / size) * 4);
  };
  const pl::Buffer scratch = device.allocate(x.size() / size + 4);

  // Each chunk goes once around the ring gathering its sum, and once more handing it out.
  for (std::size_t step = 0; step < 2 * (size - 1); ++step) {
    const pl::Buffer mine = chunk(step + 1);
    device.send((rank + 1) % size, chunk(step));
    if (step >= size - 1) {
      device.receive(rank, mine);
      continue;
    }
    const pl::Buffer theirs = scratch.slice(0, mine.size());
    device.receive(rank, theirs);
    ops.binary(pl::Binary::add, pl::DataType::f32, mine, theirs, mine);
  }
}

bool run(const pl::Runtime& rt) {
  const std::size_t size = rt.device_count();
  const pl::Device first = rt.device(0);
  const pl::Builtins ops(first);
  const pl::Buffer total = first.allocate(count * 4);
  first.fill(total, 0.0F);

  std::vector<pl::Buffer> vectors;
  for (std::size_t rank = 0; rank < size; ++rank) {
    std::vector<float> values(count);  // Whole numbers, whose sum is the same in any order.
    for (std::size_t i = 0; i < count; ++i) values[i] = static_cast<float>(i * (rank + 3) % 1021);
    const auto bytes = std::as_bytes(std::span(values));
    ops.binary(pl::Binary::add, pl::DataType::f32, total, first.allocate(bytes), total);
    all_reduce(vectors.emplace_back(rt.device(rank).allocate(bytes)), rank, size);
  }
  const pl::Bytes expected = first.read(total).get();
  return std::all_of(vectors.begin(), vectors.end(),
                     [&](const pl::Buffer& x) { return same(x.device().read(x).get(), expected); });
}

}  // namespace

int main(int argc, char** argv) { return run_example(argc, argv, 2, run); }
