// Code that peerlane did not compile: images, and the application's own kernels.
#include <cstdlib>

#include "base/files.hpp"
#include "tests/support/application.hpp"
#include "tests/support/rig.hpp"

namespace {

using namespace test;

const std::string ready_code_text =
    "extern \"C\" __global__ void k(int* x, short by) { *x = *x * 10 + by; }";

bool works(const pl::Device& device, const pl::Kernel& kernel) {
  const pl::Buffer x = upload(device, std::vector{4});
  device.launch(kernel, {}, x, short{2});
  CHECK_FAILS(device.launch(kernel, {}, x), invalid_argument, "takes 2");
  CHECK_FAILS(device.launch(kernel, {}, x, 2), invalid_argument, "argument 2");
  return download<int>(x) == std::vector{42};
}

std::span<const std::byte> bytes_of(const std::string& text) {
  return std::as_bytes(std::span(text));
}

TEST_CASE_FIXTURE(Pair, "a cubin or PTX loads from memory and from a file") {
  if (a.info().name == "host") {
    CHECK_FAILS(a.load({.code = bytes_of(ready_code_text), .entry = "k"}), invalid_argument,
                "host device");
    return;
  }
  const int gpu = std::stoi(a.info().name.substr(5));
  const pl::ScratchDirectory scratch;
  for (const std::string& target : {std::string(), "compute_" + a.info().architecture.substr(3)}) {
    const app::Code code = app::build(gpu, ready_code_text, "k", target);
    pl::write_file(scratch.path("code"), code.bytes);
    bool hook_saw_it = false;
    const pl::ModuleHooks hooks{
        .after_load = [&](void* module) { hook_saw_it = app::has_function(module, code.symbol); }};
    CHECK(works(a, a.load({.code = bytes_of(code.bytes),
                           .entry = code.symbol,
                           .hooks = node ? pl::ModuleHooks{} : hooks})));
    CHECK(hook_saw_it == !node);
    CHECK(works(a, a.load({.path = scratch.path("code")}, {code.symbol, code.symbol})[1]));
    CHECK(works(a, a.compile({.source = ready_code_text, .entry = "k", .target = target})));
    CHECK_FAILS(a.load({.code = bytes_of(code.bytes), .entry = "absent"}), not_found, "'absent'");
  }
  CHECK_FAILS(a.load({.entry = "k"}), invalid_argument, ".path");
  CHECK_FAILS(a.load({.path = scratch.path("absent"), .entry = "k"}), not_found, "absent");
  CHECK_FAILS(a.load({.code = bytes_of("\177ELF and no more than that"), .entry = "k"}),
              invalid_argument, "ends early");
}

TEST_CASE_FIXTURE(Pair, "a fatbin loads, and broken images are refused") {
  if (a.info().name == "host" || rig().survives_faults) return skip("it needs a real GPU");
  const pl::ScratchDirectory scratch;
  pl::write_file(scratch.path("k.cu"), ready_code_text);
  const std::string command =
      "nvcc -fatbin -arch=all-major -o " + scratch.path("k.fatbin") + " " + scratch.path("k.cu");
  if (std::system(command.c_str()) != 0) return missing("it needs nvcc");
  CHECK(works(a, a.load({.path = scratch.path("k.fatbin"), .entry = "k"})));
  for (const std::string& whole :
       {pl::read_file(scratch.path("k.fatbin")), app::build(0, ready_code_text, "k").bytes}) {
    CHECK_FAILS(a.load({.code = bytes_of(whole).first(whole.size() / 2), .entry = "k"}),
                invalid_argument, "ends early");
  }
  CHECK_FAILS(a.load({.code = bytes_of(
                          ".version 8.0\n.target sm_80\n.address_size 64\n.entry k() { oops; }"),
                      .entry = "k"}),
              compile_failed, "oops");
}

TEST_CASE("the application's own kernels run as they are") {
  if (lacks("adopt")) return;
  auto pair = std::make_unique<Pair>();
  if (shared_gpu(pair->a) < 0 || shared_gpu(pair->b) < 0)
    return skip("it needs two devices in primary contexts");
  const app::Context context(shared_gpu(pair->a));
  const app::Context other(shared_gpu(pair->b));
  const app::Kernel own(other, ready_code_text, "k");
  std::weak_ptr<void> loaded;
  {
    const app::Library library(app::build(context.gpu(), ready_code_text, "k"));
    loaded = library.owner;
    const pl::Kernel anywhere = pair->a.adopt(library.kernel, library.owner);
    CHECK(works(pair->a, anywhere));
    CHECK(works(pair->b, anywhere));

    const pl::Kernel at_home = pair->b.adopt(own.function());
    CHECK(works(pair->b, at_home));
    CHECK_FAILS(pair->b.launch(at_home, {.shared_bytes = 48 * kib + 1}, nullptr, short{}),
                invalid_argument, "49152");
    if (context.gpu() != other.gpu())
      CHECK_FAILS(pair->a.launch(at_home, {}, nullptr, short{}), invalid_argument, "CUkernel");
    CHECK_FAILS(pair->a.adopt(static_cast<CUfunc_st*>(nullptr)), invalid_argument, "null");
  }
  pair->rt.close();
  CHECK(loaded.expired());
}

}  // namespace
