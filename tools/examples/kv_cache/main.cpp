// kv_cache [DEVICE DEVICE]: hands a request's pages of a 60-layer cache from the device that
// prefilled them to the one that decodes, where they lie elsewhere. It is one transfer.
#include <numeric>
#include <random>

#include "tools/examples/common.hpp"

namespace pl = peerlane;

namespace {

const char* const text = R"(
// A block for each page of the request.
__global__ void prefill(unsigned* pool, const unsigned* pages, unsigned words, unsigned layer) {
  for (unsigned i = threadIdx.x; i < words; i += blockDim.x)
    pool[pages[blockIdx.x] * words + i] = (layer * 7919 + blockIdx.x) * 104729 + i * i;
}

__global__ void decode(unsigned* sums, const unsigned* pool, const unsigned* pages, unsigned words) {
  for (unsigned i = threadIdx.x; i < words; i += blockDim.x)
    atomicAdd(sums + blockIdx.x, pool[pages[blockIdx.x] * words + i] * (2 * i + 1));
})";

constexpr unsigned layers = 60;
constexpr unsigned pool_pages = 128;
constexpr unsigned request_pages = 40;
constexpr unsigned page_bytes = 4096;
constexpr pl::Shape each_page{.grid = request_pages, .block = 128};

/// A device's pools, one for each layer, and where the request lies in them.
struct Cache {
  Cache(const pl::Device& device, unsigned seed) : pages(pool_pages) {
    std::iota(pages.begin(), pages.end(), 0U);
    std::shuffle(pages.begin(), pages.end(), std::mt19937(seed));
    pages.resize(request_pages);
    table = device.allocate(std::as_bytes(std::span(pages)));
    for (unsigned layer = 0; layer < layers; ++layer) {
      pools.push_back(device.allocate(std::uint64_t{pool_pages} * page_bytes));
      request.push_back(pools.back().blocks(page_bytes, pages));
    }
  }

  std::vector<unsigned> pages;
  pl::Buffer table;
  std::vector<pl::Buffer> pools;
  std::vector<pl::Buffer> request;
};

pl::Bytes decode(const pl::Kernel& kernel, const Cache& cache) {
  const pl::Device device = cache.table.device();
  const std::uint64_t each = sizeof(unsigned) * request_pages;
  const pl::Buffer sums = device.allocate(layers * each);
  device.fill(sums, 0U);
  for (unsigned layer = 0; layer < layers; ++layer) {
    device.launch(kernel, each_page, sums.slice(layer * each, each),
                  pl::in(cache.pools[layer], cache.request[layer]), pl::in(cache.table),
                  page_bytes / 4);
  }
  return device.read(sums).get();
}

bool run(const pl::Runtime& rt) {
  const pl::Device a = rt.device(0);
  const pl::Device b = rt.device(1);
  const auto kernels = a.compile({.source = text}, {"prefill", "decode"});
  const Cache source(a, 1);
  const Cache target(b, 2);

  const pl::Transfer got = b.receive(1, pl::concat(target.request));
  for (unsigned layer = 0; layer < layers; ++layer)
    a.launch(kernels[0], each_page, pl::out(source.pools[layer], source.request[layer]),
             pl::in(source.table), page_bytes / 4, layer);
  a.send(1, pl::concat(source.request));
  const bool right = same(decode(kernels[1], target), decode(kernels[1], source));

  const pl::Report report = got.get();
  std::cout << layers * request_pages << " pages went by the route " << to_string(report.route)
            << " and the mover " << to_string(report.mover) << ".\n";
  return right;
}

}  // namespace

int main(int argc, char** argv) { return run_example(argc, argv, 2, run); }
