// The pools: usage, alignment, persistent and pinned memory, and tensors.
#include <cstring>

#include "tests/support/rig.hpp"

namespace {

using namespace test;

std::array<std::uint64_t, 4> figures(const pl::PoolUsage& usage) {
  return {usage.allocations, usage.bytes_in_use, usage.padding_bytes, usage.reserved_bytes};
}
using Figures = std::array<std::uint64_t, 4>;

TEST_CASE_FIXTURE(Pair,
                  "usage counts what is asked for, padded and reserved, and trim gives it back") {
  std::vector<pl::Buffer> kept = {a.allocate(100), a.allocate(256), a.allocate(5 * mib + 1)};
  CHECK(figures(a.memory_usage().device) == Figures{3, 5 * mib + 357, 156 + 255, 8 * mib});
  CHECK(figures(b.memory_usage().device) == Figures{});
  a.write(kept.back(), noise(5 * mib + 1, 1));
  kept.pop_back();
  a.trim();
  CHECK(figures(a.memory_usage().device) == Figures{2, 356, 156, 2 * mib});
  kept.clear();
  a.trim();
  CHECK(a.memory_usage().device.reserved_bytes + a.memory_usage().pinned.reserved_bytes == 0);
}

TEST_CASE_FIXTURE(Pair, "persistent memory is of exact size, and serves only that size again") {
  pl::Buffer weights = a.allocate(noise(3 * mib + 256, 1), {.persistent = true});
  CHECK(holds(weights, noise(3 * mib + 256, 1)));
  CHECK(figures(a.memory_usage().device) == Figures{1, 3 * mib + 256, 0, 3 * mib + 256});
  const void* const address = std::exchange(weights, {}).address();
  CHECK(a.allocate(3 * mib).address() != address);
  CHECK(a.allocate(3 * mib, {.persistent = true}).address() != address);
  CHECK(a.allocate(3 * mib + 256, {.persistent = true}).address() == address);
}

TEST_CASE_FIXTURE(Pair, "growing buffers hold twice their peak, and wait for no running kernel") {
  Latch latch(a);
  const pl::Future<void> running = latch.stall(a.allocate(4));
  for (const bool persistent : {false, true}) {
    for (std::uint64_t size = 2 * mib; size <= 80 * mib; size += 2 * mib) {
      (void)a.allocate(size, {.persistent = persistent});
      if (!persistent) (void)a.allocate(size / 2, {.pinned = true});
    }
    CHECK(a.memory_usage().device.reserved_bytes <= 162 * mib);
  }
  // Not every driver has pinned memory that can be freed meanwhile.
  CHECK(a.memory_usage().pinned.reserved_bytes <= (a.info().name == "host" ? 82 : 160) * mib);
  CHECK_FALSE(running.wait_for(0s));
}

TEST_CASE("one allocation may be nearly the whole device, and reserves at most 2 MiB more") {
  const Pair pair;
  if (pair.a.info().name == "host" || !rig().route) return skip("it needs a GPU to itself");
  if (rig().devices[1] != "cuda:0") return skip("one rig is enough");
  const std::uint64_t bytes = pair.a.info().memory_bytes / 100 * 90 + 1;
  CHECK(pair.b.allocate(bytes / 2).size() == bytes / 2);  // Its slab has to make way.
  const pl::Buffer x = pair.a.allocate(bytes);
  CHECK(pair.a.memory_usage().device.reserved_bytes - bytes <= 2 * mib);
  pair.a.write(x.slice(bytes - 9, 9), noise(9, 1));
  CHECK(holds(x.slice(bytes - 9, 9), noise(9, 1)));
}

TEST_CASE("pinned memory of finished work is free again, and persistent memory shares no slab") {
  const Pair pair({.device_pool_bytes = 2 * mib, .pinned_pool_bytes = 2 * mib});
  const pl::Buffer x = pair.a.allocate(64);
  for (int i = 0; i < scaled(300); ++i) {
    if (i % 2 == 0) pair.a.write(x, noise(64, 1));
    // A node's read goes at its client's pace, so no allocation waits for it.
    if (i % 2 == 1 && !rig().through_node) pair.a.read(x);
    REQUIRE_NOTHROW((void)pair.a.allocate(2 * mib, {.pinned = true}));
  }
  CHECK_FAILS(pair.a.allocate(1, {.persistent = true}), out_of_memory);
}

TEST_CASE("alignment can be set for each pool") {
  const pl::Runtime rt({.devices = rig().devices, .alignment = {.device = 4096, .pinned = 16}});
  const pl::Device device = rt.device(0);
  std::vector<pl::Buffer> kept;
  for (int i = 0; i < 8; ++i) {
    kept.push_back(device.allocate(1, {.persistent = i % 2 == 0}));
    CHECK(reinterpret_cast<std::uintptr_t>(kept.back().address()) % 4096 == 0);
    kept.push_back(device.allocate(1, {.pinned = true}));
  }
  CHECK(device.memory_usage().pinned.padding_bytes == 8 * 15);
  CHECK_FAILS(pl::Runtime({.devices = {"host"}, .alignment = {.device = 100}}), invalid_argument,
              "100", "4096");
}

TEST_CASE_FIXTURE(Pair, "a pinned buffer is filled in place, and works as any other") {
  const Data data = noise(100 * kib, 1);
  const pl::Buffer in = a.allocate(data.size(), {.pinned = true});
  const pl::Buffer out = b.allocate(data.size(), {.pinned = true});
  const pl::Buffer x = a.allocate(data.size());
  const pl::Buffer y = b.allocate(data.size());
  node ? a.write(in, data).get()
       : void(std::memcpy(in.in_place().data(), data.data(), data.size()));
  CHECK(rt.copy(in, x).get().route == pl::Route::direct);
  rt.copy(x, y);
  CHECK(rt.copy(y, out).get().route == pl::Route::direct);
  CHECK((node ? holds(out, data) : std::equal(data.begin(), data.end(), out.in_place().begin())));

  a.fill(in, 5U);
  a.launch(compile(a, "add"), {}, in, 2U, std::size_t{1});
  rt.copy(in, out);
  b.write(out.slice(8, 4), std::as_bytes(std::span<const unsigned>({{9}})));
  rt.copy(out, x);
  CHECK(download<unsigned>(out.slice(0, 12)) == std::vector{7U, 5U, 9U});
  CHECK(download<unsigned>(x.slice(0, 12)) == std::vector{7U, 5U, 9U});
  if (a.info().name != "host" && !node) CHECK_FAILS(x.in_place(), invalid_argument, "pinned");
  CHECK_FAILS(a.allocate(2048 * mib, {.pinned = true}), out_of_memory, "pinned_pool_bytes");
}

TEST_CASE_FIXTURE(Pair, "tensors share one allocation, contiguous or pitched, with their data") {
  const Data data = noise(2 * 3 * 70 * 4, 1);
  const std::vector<pl::Tensor> tensors =
      a.allocate_tensors({{.shape = {5}, .element_bytes = 2},
                          {.shape = {2, 3, 70}, .element_bytes = 4, .pitched = true, .data = data},
                          {.shape = {4, 0}},
                          {.shape = {3, 7}}});
  CHECK(a.memory_usage().device.allocations == 1);
  CHECK(tensors[1].strides == std::vector<std::int64_t>{1536, 512, 4});
  CHECK(tensors[3].strides == std::vector<std::int64_t>{7, 1});
  CHECK(tensors[1].storage.address() == static_cast<char*>(tensors[0].storage.address()) + 256);
  CHECK((tensors[3].view.contiguous() && !tensors[1].view.contiguous() &&
         tensors[2].view.size() == 0));
  CHECK(holds(tensors[1].view, data));
  CHECK(holds(tensors[1].storage.slice(4 * 512, 280), std::span(data).subspan(4 * 280, 280)));

  CHECK_FAILS(a.allocate_tensors({{}, {.shape = {3}, .data = data}}), size_mismatch, "part 1",
              "1680");
  CHECK_FAILS(a.allocate_tensors({{.shape = {1UL << 40, 1UL << 40}}}), invalid_argument,
              "overflows");
  CHECK(a.memory_usage().device.allocations == 1);
}

}  // namespace
