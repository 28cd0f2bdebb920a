// Naming and opening devices.
#include <dlfcn.h>

#include "backend/device_name.hpp"
#include "tests/support/checks.hpp"

namespace {

TEST_CASE("a bad device name is refused with the valid forms") {
  for (const char* name : {"", "gpu", "cuda", "cuda:", "cuda:-1", "cuda:-0", "cuda:+1", "cuda:1x",
                           "cuda: 0", "CUDA:0", "cuda:99999999999", "cuda:/private",
                           "cuda:0/shared", "host/private", "host:0", "cuda:GPU-12"}) {
    CAPTURE(name);
    CHECK_FAILS(pl::Runtime({.devices = {"host", name}}), invalid_argument, name, "cuda:N");
  }
  CHECK_FAILS(pl::Runtime(pl::RuntimeOptions{}), invalid_argument, "0 devices");
  CHECK_FAILS(pl::Runtime({.devices = {"\x1b[2J{}"}}), invalid_argument, "'\\x1b[2J{}'");
  CHECK(pl::backend::parse_device_name("cuda:12/private").ordinal == 12);
}

// It needs a process of its own, with a driver that could be loaded.
TEST_CASE("host devices load no driver" * doctest::skip()) {
  const auto is_loaded = [] { return dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) != nullptr; };
  const pl::Runtime rt({.devices = {"host"}});
  CHECK(test::holds(test::upload(rt.device(0), test::noise(9, 1)), test::noise(9, 1)));
  CHECK_FALSE(is_loaded());
  CHECK(pl::devices().size() > 1);
  CHECK(is_loaded());
}

// It needs a process of its own, whose GPUs are hidden: the driver looks only when it starts.
TEST_CASE("a GPU that is not there is never replaced by a host device" * doctest::skip()) {
#ifdef PEERLANE_HAS_CUDA
  const char* const reason = "NVIDIA driver";
#else
  const char* const reason = "built without the CUDA Toolkit";
#endif
  CHECK_FAILS(pl::Runtime({.devices = {"cuda:0"}}), unavailable, "cuda:0", reason, "`host`");
  REQUIRE(pl::devices().size() == 1);
  CHECK(pl::devices()[0].name == "host");
}

}  // namespace
