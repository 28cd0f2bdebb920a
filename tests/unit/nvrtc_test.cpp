// The real NVRTC, which needs no GPU.
#include "backend/cuda/nvrtc.hpp"

#include <filesystem>
#include <set>

#include "backend/cuda/toolkit.hpp"
#include "base/files.hpp"
#include "jit/program.hpp"
#include "kernels/builtin_sources.hpp"
#include "kernels/copy_kernels.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/gpu_kernels.hpp"
#include "tests/support/kernels.hpp"
#include "views/manifest.hpp"

namespace {

constexpr char32_t a_bool = 'o' | 1 << 8;
constexpr char32_t a_struct = 'o' | 1 << 9;

/// Without the bits of their elements.
std::u32string letters_of(const pl::backend::Image& image) {
  std::u32string kinds = image.entries[0].kinds.value_or(U"");
  for (char32_t& type : kinds) {
    if ((type & pl::backend::of_scalars) != 0) type &= 0x7f;
  }
  return kinds;
}

pl::backend::Image compile(const std::string& source, const std::string& entry,
                           const char* target = "sm_90") {
  return pl::backend::cuda::compile({{.source = source}, {entry}}, target, 13000);
}

TEST_CASE("NVRTC gives machine code, the entry's symbol and its parameters' kinds") {
  const pl::backend::Image image = compile(R"(
    #include <cuda_fp16.h>
    #define T broken
    namespace Lj1 { template <class U> __global__ void k(const U* __restrict__, float, size_t, __half, bool) {} })",
                                           "Lj1::k<int>");
  CHECK(image.code.starts_with("\177ELF"));
  CHECK(image.entries[0].symbol.starts_with("_ZN3Lj11kIiE"));
  CHECK(letters_of(image) == std::u32string{'p', 'f', 'i', a_struct, a_bool});
  CHECK(compile("extern \"C\" __global__ void k() {}", "k").entries[0].symbol == "k");
  CHECK(letters_of(compile(test::kernel_text, "stall")) == U"ppii");
  const std::string dependent = "__global__ void k() { cudaGridDependencySynchronize(); }";
  CHECK(compile(dependent, "k").code ==
        compile("#include <cuda_device_runtime_api.h>\n" + dependent, "k").code);
}

TEST_CASE("NVRTC compiles the device header, and the kernels that only a GPU runs") {
  pl::backend::Unit unit{{.source = test::gpu_kernel_text, .checked = true},
                         {"tiled", "im2col", "paired", "product<__nv_bfloat16, float, 8, 32>"}};
  pl::jit::add_device_header(unit.source);
  const std::u32string kinds =
      pl::backend::cuda::compile(unit, "sm_90", 13000).entries[0].kinds.value_or(U"");
  REQUIRE(kinds.starts_with(std::u32string{'o', a_struct, 'i', 'i'}));
  const pl::backend::ArrayType span(kinds[4]);
  CHECK((span.rank == 0 && span.checked && span.index_bytes == 8 && span.element_bytes == 4 &&
         span.alignment == 4));
}

TEST_CASE("NVRTC tells the element type of each pointer, Span and TensorSpan") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"const volatile float* __restrict__", "float32"},
      {"double (*)[4]", "float64"},
      {"size_t*", "uint64"},
      {"signed char*", "int8"},
      {"bool*", "bool"},
      {"const half*", "float16"},
      {"nv_bfloat16*", "bfloat16"},
      {"__nv_fp8_e4m3*", "float8_e4m3fn"},
      {"__nv_fp8_e5m2*", "float8_e5m2"},
      {"peerlane::Span<const __half, int>", "float16"},
      {"peerlane::TensorSpan<short, 8>", "int16"},
      {"peerlane::Span<Large>", "bytes"},
      {"char*", "bytes"},
      {"cuda::std::byte*", "bytes"},
      {"const void*", "bytes"},
      {"float4*", "bytes"},
      {"__half2*", "bytes"},
      {"Box<__half>*", "bytes"},
      {"__half**", "bytes"},
      {"float", "bytes"}};
  pl::backend::Unit unit{{.source = R"(
    #include <cuda_fp8.h>
    #include <cuda/std/cstddef>
    #include <peerlane/arguments.cuh>
    struct Large { char bytes[16383]; };
    template <class> struct Box;
    __global__ void k(int)"},
                         {"k"}};
  for (const auto& [type, name] : cases) unit.source.source += ", " + type;
  unit.source.source += ") {}";
  pl::jit::add_device_header(unit.source);
  const std::u32string kinds =
      pl::backend::cuda::compile(unit, "sm_90", 13000).entries[0].kinds.value_or(U"");
  REQUIRE(kinds.size() == cases.size() + 1);
  for (std::size_t i = 0; i < cases.size(); ++i) {
    CAPTURE(cases[i].first);
    CHECK(pl::name_of(pl::backend::Parameter{.type = kinds[i + 1]}.element()) == cases[i].second);
  }
  CHECK(pl::backend::ArrayType(kinds[10]).element_bytes == 2);
  CHECK(pl::backend::ArrayType(kinds[12]).element_bytes == 16383);
  CHECK_NOTHROW(compile("typedef unsigned short __half; __global__ void k(__half*) {}", "k"));
}

TEST_CASE("a confined unit may use the Toolkit, and cannot leave it or steer its includes") {
  const std::vector<std::string> system = pl::backend::cuda::system_includes(13000);
  const auto find = [&](const pl::KernelSource& source) {
    return pl::jit::find_includes({source, {"k"}, 1, std::vector<std::string>{}}, system);
  };
  CHECK(find({.source = R"(
    #include "cuda_fp16.h"
    #include <cuda_fp8.h>
    #include <mma.h>
    #include <cooperative_groups/reduce.h>
    #include <cuda/barrier>
    #include <cuda/std/complex>
    #include <cub/cub.cuh>)"})
            .is_cacheable);

  const pl::ScratchDirectory scratch;
  pl::write_file(scratch.path("memory.h"), "#error secret");
  const std::string climb = std::filesystem::relative(scratch.path(""), system.at(0));
  CHECK_FAILS(find({.source = "#include <" + climb + "/memory.h>"}), unauthorized, "memory.h");
  const pl::KernelSource steered{.source = "#include <thrust/universal_allocator.h>",
                                 .defines = {{"__THRUST_DEVICE_SYSTEM_ROOT", "elsewhere"}}};
  CHECK_FALSE(pl::jit::find_includes({steered, {"k"}}, system).is_cacheable);
  CHECK_FAILS(find({.source = steered.source,
                    .defines = {{"__THRUST_DEVICE_SYSTEM_MEMORY_HEADER",
                                 '"' + scratch.path("memory.h") + '"'}}}),
              unauthorized, "memory.h", "universal_allocator.h");
}

TEST_CASE("a file of the user's that a Toolkit header includes is in the key") {
  const pl::ScratchDirectory scratch;
  const pl::backend::Unit unit{{.source = "#include <cuda_fp16.h>\n#include <cuda/std/cstdint>",
                                .include_paths = {scratch.path("")}},
                               {"k"}};
  const auto fingerprint = [&] {
    return pl::jit::find_includes(unit, pl::backend::cuda::system_includes(13000)).fingerprint;
  };
  std::set<std::string> seen{fingerprint()};
  CHECK(seen.contains(fingerprint()));
  std::filesystem::create_directory(scratch.path("nv"));
  for (const char* text : {"#error one", "#error two"}) {
    pl::write_file(scratch.path("nv/target"), text);
    CHECK(seen.insert(fingerprint()).second);
    CHECK_FAILS(pl::backend::cuda::compile(unit, "sm_90", 13000), compile_failed, text);
  }
}

TEST_CASE("NVRTC shows no line of a file that only names the source") {
  const pl::ScratchDirectory scratch;
  const std::string path = scratch.path("real.cu");
  pl::write_file(path, "secret\nsecret\nsecret\n");
  const pl::KernelSource source{.source = "#line 1 \"" + path + "\"\n__global__ void k() { oops; }",
                                .name = path,
                                .line_info = true};
  const pl::Failure failure = pl::attempt([&] {
    pl::backend::cuda::compile({source, {"k"}}, "sm_90", 13000);
  });
  REQUIRE(failure);
  const std::string_view message = failure->what();
  CHECK(message.find("oops;") != std::string::npos);
  CHECK(message.find("secret") == std::string::npos);
}

TEST_CASE("NVRTC gets the options, the device's own features, CCCL and mangled names") {
  const auto ptx = [](pl::KernelSource source) {
    source.source = "__global__ void k(float* x) { *x = sinf(*x); }";
    source.target = "compute_90";
    return pl::backend::cuda::compile({source, {"k"}}, "sm_90", 13000).code;
  };
  CHECK(ptx({}).find("sin.approx") == std::string::npos);
  CHECK(ptx({.fast_math = true}).find("sin.approx") != std::string::npos);
  CHECK(ptx({}).find(".loc\t") == std::string::npos);
  CHECK(ptx({.line_info = true}).find(".loc\t") != std::string::npos);

  const char* const hopper = "__global__ void k() { asm volatile(\"wgmma.fence.sync.aligned;\"); }";
  CHECK_NOTHROW(compile(hopper, "k"));
  CHECK_FAILS(compile(hopper, "k", "sm_80"), compile_failed, "sm_80");
  CHECK_NOTHROW(compile(
      "#include <cuda/std/cmath>\n#include <mma.h>\n__global__ void k(float* x) { *x = INFINITY; }",
      "k"));
  const char* const overloads = "__global__ void k(int) {} __global__ void k(float*) {}";
  CHECK(compile(overloads, "_Z1kPf").entries[0].symbol == "_Z1kPf");
  CHECK_FAILS(compile("#include <cuda_absent.h>", "k"), compile_failed, "nvidia-cuda-runtime",
              "CUDA_PATH");
}

TEST_CASE("the copy kernels compile for a GPU") {
  for (const char* architecture : {"sm_75", "sm_90"})
    CHECK(pl::backend::cuda::compile(pl::kernels::CopyKernels::unit(), architecture, 13000)
              .code.starts_with("\177ELF"));
}

TEST_CASE("every built-in kernel compiles for a GPU") {
  namespace kernels = pl::kernels;
  // Variants of one source and formula go into one compile.
  std::map<std::pair<const char*, std::string_view>, pl::backend::Unit> units;
  const auto add = [&](const kernels::Variant& variant) {
    pl::backend::Unit& unit = units[{variant.text.data(), variant.formula}];
    unit.source = variant.source();
    if (std::count(unit.entries.begin(), unit.entries.end(), variant.entry) == 0)
      unit.entries.push_back(variant.entry);
  };
  for (const auto type : {pl::DataType::f32, pl::DataType::f16, pl::DataType::bf16}) {
    add(kernels::transpose(type));
    for (const std::uint64_t pack : {1UL, 16 / kernels::size_of(type)}) {
      for (int i = 0; i <= static_cast<int>(pl::Unary::silu); ++i)
        add(kernels::unary(static_cast<pl::Unary>(i), type, type, pack));
      for (int i = 0; i < 6; ++i) {
        add(kernels::binary(static_cast<pl::Binary>(i), type, pack));
        add(kernels::unary(pl::Unary::identity, type, static_cast<pl::DataType>(i % 3),
                           std::min(pack, 4UL)));
        add(kernels::reduce(static_cast<pl::Reduction>(i % 3), type, i < 3, pack));
        add(kernels::each_row(static_cast<kernels::RowKind>(i % 3), type, pack, i < 3));
      }
    }
  }
  for (const auto& [key, unit] : units)
    CHECK(pl::backend::cuda::compile(unit, "sm_80", 13000).entries.size() == unit.entries.size());
}

TEST_CASE("without a toolkit, NVRTC and the headers are found in Python's wheels") {
  const pl::ScratchDirectory scratch;
  const std::string wheels = std::filesystem::canonical(scratch.path("")).string() +
                             "/my [env]/lib/python3.12/site-packages/nvidia";
  for (const char* file : {"cuda_nvrtc/lib/libnvrtc.so.12", "cuda_runtime/include/cuda_fp16.h",
                           "cuda_cccl/include/cuda/std/cstdint", "cu13/include/cuda_fp16.h",
                           "cu13/include/cccl/cuda/std/cstdint"}) {
    const std::filesystem::path path = std::filesystem::path(wheels) / file;
    std::filesystem::create_directories(path.parent_path());
    pl::write_file(path, "");
  }
  using Paths = std::vector<std::string>;
  const std::string library = wheels + "/cuda_nvrtc/lib/libnvrtc.so.12";
  CHECK(pl::backend::cuda::header_directories(library) ==
        Paths{wheels + "/cuda_runtime/include", wheels + "/cuda_cccl/include"});
  const Paths unified{wheels + "/cu13/include", wheels + "/cu13/include/cccl"};
  CHECK(pl::backend::cuda::header_directories(wheels + "/cu13/lib/libnvrtc.so.13") == unified);

  const test::Setting active("VIRTUAL_ENV", (wheels + "/../../../..").c_str());
  const Paths candidates = pl::backend::cuda::nvrtc_candidates(12040);
  CHECK(std::any_of(candidates.begin(), candidates.end(), [&](const std::string& path) {
    return std::filesystem::weakly_canonical(path) == library;
  }));
  const test::Setting named("CUDA_PATH", (wheels + "/cu13").c_str());
  CHECK(pl::backend::cuda::header_directories("/nowhere/lib/libnvrtc.so.13") == unified);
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
