// Buffers: allocating, wrapping, slicing, writing, reading and filling.
#include <limits>

#include "tests/support/rig.hpp"

namespace {

using namespace test;

TEST_CASE_FIXTURE(Pair, "bytes of any size come back as written") {
  for (const std::uint64_t size : {0UL, 1UL, 255UL, 4097UL, 3 * mib + 1}) {
    CAPTURE(size);
    Data data = noise(size, size);
    const pl::Buffer x = upload(a, data);
    const Data written = data;
    std::fill(data.begin(), data.end(), std::byte{0});  // The write has taken its own copy.
    CHECK(holds(x, written));
    CHECK(x.size() == size);
    CHECK(x.device() == a);
    CHECK(reinterpret_cast<std::uintptr_t>(x.address()) % 256 == 0);
  }
}

TEST_CASE("reads and writes that do not fit in pinned memory are staged") {
  const Pair pair({.pinned_pool_bytes = 0, .staging_bytes = 64 * kib});
  const Data data = noise(mib + 13, 1);
  CHECK(holds(upload(pair.a, data), data));
}

TEST_CASE_FIXTURE(Pair, "a slice is a window on its parent") {
  Data expected = noise(1000, 1);
  const pl::Buffer x = upload(a, expected);
  const pl::Buffer inner = x.slice(100, 500).slice(11, 20);
  CHECK(inner.address() == static_cast<char*>(x.address()) + 111);
  a.write(inner, repeated(20, 7));
  std::fill_n(expected.begin() + 111, 20, std::byte{7});
  CHECK(holds(x, expected));
  CHECK(x.slice(1000, 0).size() == 0);

  CHECK_FAILS(x.slice(999, 2), invalid_argument, "999", "1000");
  CHECK_FAILS(x.slice(1001, 0), invalid_argument);
  CHECK_FAILS(x.slice(2, std::numeric_limits<std::uint64_t>::max()), invalid_argument);
  CHECK_FAILS(inner.slice(0, 21), invalid_argument);
}

TEST_CASE_FIXTURE(Pair, "fill repeats a pattern at any offset, and touches no neighbour") {
  const Data background = noise(mib + 64, 1);
  const pl::Buffer x = a.allocate(background.size());
  for (const std::uint64_t width : {1U, 2U, 4U, 8U}) {
    for (const std::uint64_t offset : {0U, 1U, 2U, 4U, 7U}) {
      for (const std::uint64_t size : {0UL, width, 3 * width, 700 * kib + width}) {
        const Data pattern = noise(width, size + offset);
        Data expected = background;
        for (std::uint64_t i = 0; i < size; ++i) expected[offset + i] = pattern[i % width];
        a.write(x, background);
        a.fill(x.slice(offset, size), pattern);
        CHECK_MESSAGE(holds(x, expected), width, " ", offset, " ", size);
      }
    }
  }
  a.fill(x.slice(0, 16), 1.5);
  a.fill(x.slice(16, 8), 0x0102010201020102);
  CHECK(download<double>(x.slice(0, 16)) == std::vector{1.5, 1.5});
  CHECK(download<std::uint16_t>(x.slice(16, 8)) == std::vector<std::uint16_t>(4, 0x0102));
}

TEST_CASE_FIXTURE(Pair, "sizes that do not agree are refused") {
  const pl::Buffer x = upload(a, repeated(10, 1));
  CHECK_FAILS(a.write(x, repeated(11, 2)), size_mismatch, "write", "11", "10");
  CHECK_FAILS(a.write(x, repeated(9, 2)), size_mismatch);
  CHECK_FAILS(a.fill(x, 1.0F), invalid_argument, "fill", "4", "10");
  CHECK_FAILS(a.fill(x, repeated(5, 2)), invalid_argument);
  CHECK_FAILS(a.fill(x, Data{}), invalid_argument);
  CHECK(holds(x, repeated(10, 1)));
}

TEST_CASE_FIXTURE(Pair, "foreign and empty handles are refused") {
  const Pair other;
  const pl::Buffer x = a.allocate(4);
  CHECK_FAILS(b.read(x), invalid_argument, "read", "device 0", "device 1");
  CHECK_FAILS(b.send(1, x), invalid_argument, "send");
  CHECK_FAILS(other.a.receive(1, x), invalid_argument, "another runtime");
  CHECK_FAILS(other.rt.copy(x, other.b.allocate(4)), invalid_argument, "another runtime");
  CHECK_FAILS(other.rt.route(a, b), invalid_argument, "another runtime");
  CHECK_FAILS(a.fill(pl::Buffer(), 0), invalid_argument, "Buffer is empty");
  CHECK_FAILS(pl::Buffer().device(), invalid_argument);
  CHECK_FAILS(pl::Device().allocate(1), invalid_argument, "Device is empty");
  CHECK_FAILS(pl::Transfer().get(), invalid_argument, "Future is empty");
  CHECK_FAILS(pl::Transfer().cancel(), invalid_argument);
  CHECK_FAILS(rt.device(rt.device_count()), invalid_argument);
  CHECK_FAILS(a.wrap(nullptr, 1), invalid_argument);
  CHECK_FAILS(a.wrap(x.address(), ~std::uint64_t{0}), invalid_argument);
  CHECK(rt.pending().empty());
  CHECK(rt.stats().failed == 0);
}

TEST_CASE("an allocation past the limit says what there is, and the runtime goes on") {
  const Pair pair({.device_pool_bytes = 8 * mib});
  const pl::Buffer kept = pair.a.allocate(5 * mib);
  CHECK_FAILS(pair.a.allocate(4 * mib), out_of_memory, "4194304", "5242880 in use", "8388608");
  CHECK_FAILS(pair.a.allocate(~std::uint64_t{0}), out_of_memory);
  CHECK(holds(upload(pair.a, noise(mib, 1)), noise(mib, 1)));
  CHECK_FAILS(Pair().a.allocate(std::uint64_t{1} << 50), out_of_memory);
}

TEST_CASE("a small buffer still fits when one large slab is all that the pool may have") {
  const Pair pair({.device_pool_bytes = 64 * mib});
  CHECK(pair.a.allocate(64 * mib).size() == 64 * mib);
  const pl::Buffer kept = pair.a.allocate(20 * mib);
  CHECK(holds(upload(pair.a, noise(99, 1)), noise(99, 1)));
}

TEST_CASE("pinned memory that is free but of the wrong size makes way") {
  const Pair pair({.pinned_pool_bytes = 4 * mib});
  const pl::Buffer x = pair.a.allocate(9 * mib);
  CHECK(stderr_of([&] {
          for (const std::uint64_t size : {mib, 2 * mib, 4 * mib, kib}) {
            pair.a.write(x.slice(0, size), repeated(size, 1)).get();
          }
        }) == "");
}

TEST_CASE_FIXTURE(Pair, "typed values own their bytes") {
  const auto first = a.read(upload(a, std::vector{1, 2})).get().as<int>();
  for (int i = 0; i < 10; ++i) download(upload(a, std::vector{3, 4}));
  CHECK(std::vector(first.begin(), first.end()) == std::vector{1, 2});
}

TEST_CASE("a loop that runs ahead of the device does not run out of memory") {
  const Pair pair({.device_pool_bytes = 16 * mib});
  for (std::uint64_t i = 0; i < 40; ++i) pair.a.fill(pair.a.allocate((i % 4 + 1) * 4 * mib), i);
  pair.a.sync();
  CHECK(pair.rt.stats().bytes_in_use == 0);
  CHECK(pair.rt.stats().bytes_reserved <= 16 * mib);
}

TEST_CASE_FIXTURE(Pair, "a dropped buffer's memory is reused") {
  const void* const first = a.allocate(3 * mib).address();
  CHECK(a.allocate(3 * mib).address() == first);
  CHECK(rt.stats().bytes_reserved == 4 * mib);
}

}  // namespace
