// Streams, memory and kernels of the CUDA runtime API, beside peerlane.
#include <cuda_runtime_api.h>

#include "base/shared_library.hpp"
#include "tests/support/application.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/kernels.hpp"
#include "tests/support/rig.hpp"

#if CUDART_VERSION >= 12080
namespace {

using namespace test;

TEST_CASE_FIXTURE(Pair, "the runtime API's streams, memory and kernels work as they are" *
                            doctest::test_suite("features")) {
  if (lacks("streams")) return;
  if (shared_gpu(a) != 0) return skip("it needs the primary context of GPU 0");
  pl::SharedLibrary library(PEERLANE_CUDART);
  library.pin();
  const auto call = [&](const char* name, auto... arguments) {
    REQUIRE(library.symbol<cudaError_t (*)(decltype(arguments)...)>(name)(arguments...) ==
            cudaSuccess);
  };
  const app::Code code = app::build(0, kernel_text, "add");
  const std::size_t count = 1 << 20;
  cudaStream_t stream = nullptr;
  cudaLibrary_t kernels = nullptr;
  cudaKernel_t add = nullptr;
  void* plain = nullptr;
  void* pooled = nullptr;
  call("cudaStreamCreate", &stream);
  call("cudaLibraryLoadData", &kernels, code.bytes.data(), nullptr, nullptr, 0U, nullptr, nullptr,
       0U);
  call("cudaLibraryGetKernel", &add, kernels, code.symbol.c_str());
  call("cudaMalloc", &plain, 4 * count);
  call("cudaMallocAsync", &pooled, 4 * count, stream);
  call("cudaMemsetAsync", plain, 1, 4 * count, stream);

  const pl::Buffer x = a.wrap(plain, 4 * count);
  a.launch(a.adopt(add), {.grid = 64, .block = 256, .stream = stream}, x, 6U, count);
  rt.copy(x, a.wrap(pooled, 4 * count), {.stream = stream}).wait_on(stream);
  std::vector<unsigned> seen(count);
  call("cudaMemcpyAsync", seen.data(), pooled, 4 * count, cudaMemcpyDeviceToHost, stream);
  call("cudaStreamSynchronize", stream);
  CHECK(seen == std::vector(count, 0x01010107U));

  rt.close();
  call("cudaFree", pooled);
  call("cudaFree", plain);
  call("cudaLibraryUnload", kernels);
  call("cudaStreamDestroy", stream);
}

}  // namespace
#endif
