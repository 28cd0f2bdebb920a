// The real NVRTC, which needs no GPU.
#include "backend/cuda/nvrtc.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/kernels.hpp"

namespace {

pl::backend::Image compile(const std::string& source, const std::string& entry,
                           const char* target = "sm_90") {
  return pl::backend::cuda::compile({.source = source, .entry = entry}, target, 13000);
}

TEST_CASE("NVRTC gives machine code, the entry's symbol and its parameters' kinds") {
  const pl::backend::Image image = compile(R"(
    #include <cuda_fp16.h>
    #define T broken
    namespace Lc1 { template <class U> __global__ void k(const U* __restrict__, float, size_t, __half) {} })",
                                           "Lc1::k<int>");
  CHECK(image.code.starts_with("\177ELF"));
  CHECK(image.symbol.starts_with("_ZN3Lc11kIiE"));
  CHECK(std::string(reinterpret_cast<const char*>(image.kinds.data()), image.kinds.size()) ==
        "pfio");
  CHECK(compile("extern \"C\" __global__ void k() {}", "k").symbol == "k");
  CHECK(compile(test::kernel_text, "stall").kinds.size() == 4);
}

TEST_CASE("NVRTC's errors carry the user's own line") {
  CHECK_FAILS(compile("\n__global__ void k() { oops(1); }", "k"), compile_failed, "kernel.cu(2)",
              "oops(1);", "sm_90");
  CHECK_FAILS(compile("__global__ void k() {}", "other"), not_found, "'other'");
  CHECK_FAILS(compile("__device__ void k() {}", "k"), not_found, "'k'");
  CHECK_FAILS(compile("__global__ void k() {", "k"), compile_failed);
  CHECK_FAILS(compile("__global__ void k() {}", "k", "sm_12"), unavailable, "sm_12");
}

}  // namespace
