#include <peerlane/peerlane.hpp>

#include <cstdio>

#if __has_include("runtime/service.hpp") || defined(PEERLANE_HAS_CUDA) || defined(FMT_SHARED)
#error "peerlane's own settings have reached its user"
#endif

namespace pl = peerlane;

int main() {
  const pl::Runtime rt({.devices = {"host", "host"}});
  const pl::Buffer x = rt.device(0).allocate(4);
  const pl::Buffer y = rt.device(1).allocate(4);
  rt.device(0).fill(x, 42);
  rt.copy(x, y);
  if (rt.device(1).read(y).get().as<int>()[0] != 42) return 1;
  try {
    rt.copy(x, y.slice(0, 2)).get();
  } catch (const pl::Error& error) {
    std::puts("The consumer moved its bytes, and caught an error.");
    return error.code() == pl::Errc::size_mismatch ? 0 : 1;
  }
  return 1;
}
