// Small transfers share kernels and fences, and keep the promises.
#include "tests/support/rig.hpp"

namespace {

using namespace test;

TEST_CASE_FIXTURE(Pair,
                  "small transfers of any size and alignment that wait for one kernel all arrive") {
  Latch latch(a);
  const Data data = noise(400 * kib, 1);
  Data expected = repeated(data.size() + 16, 0);
  const pl::Buffer x = upload(a, data);
  const pl::Buffer y = upload(b, expected);
  b.sync();
  latch.stall(x);
  std::vector<pl::Transfer> all;
  for (std::uint64_t i = 0; i < 400; ++i) {
    const std::uint64_t from = i * kib + i % 7;
    const std::uint64_t to = from + i % 5 * 4 + i % 11 / 10;
    const std::uint64_t size = i * i % 990;
    all.push_back(rt.copy(x.slice(from, size), y.slice(to, size)));
    std::copy_n(&data[from], size, &expected[to]);
  }
  latch.open();
  CHECK(holds(y, expected));
  if (rt.route(a, b).route == pl::Route::staged) return;
  CHECK(std::count_if(all.begin(), all.end(),
                      [](const auto& each) { return each.get().mover == pl::Mover::kernel; }) > 0);
}

TEST_CASE_FIXTURE(Pair, "small copies that depend on each other keep their order") {
  constexpr std::uint64_t slots = 64;
  constexpr std::uint64_t bytes = 4 * kib;
  Data expected = noise(slots * bytes, 1);
  const pl::Buffer x = upload(a, expected);
  // Each copy reads what the one `gap` before it wrote, and overwrites what an earlier one read.
  for (const std::uint64_t gap : {1U, 2U, 7U, 31U}) {
    const pl::Transfer gate = a.receive(gap, x);
    expected = noise(x.size(), gap);
    const pl::Buffer fresh = upload(b, expected);
    for (std::uint64_t i = 0; i < 300; ++i) {
      const std::uint64_t from = i % slots * bytes;
      const std::uint64_t to = (i + gap) % slots * bytes + 16;
      rt.copy(x.slice(from, bytes - 16), x.slice(to, bytes - 16));
      std::copy_n(&expected[from], bytes - 16, &expected[to]);
    }
    b.send(gap, fresh);
    CHECK(holds(x, expected));
  }
}

TEST_CASE_FIXTURE(Pair,
                  "in a flood, each transfer has its own outcome, and the last settle unprompted") {
  const auto count = static_cast<std::uint64_t>(scaled(3000));
  Data expected = noise(count * 64, 1);
  const pl::Buffer x = upload(a, expected);
  const pl::Buffer y = upload(b, repeated(x.size(), 0));
  a.receive(count, x.slice(70 * 64, 1)).cancel();
  std::vector<pl::Transfer> all;
  for (std::uint64_t i = 0; i < count; ++i) {
    a.send(i, x.slice(i * 64, 64));
    all.push_back(b.receive(i, y.slice(i * 64, i == 90 ? 63 : 64)));
  }
  REQUIRE(all.back().wait_for(test_timeout));
  CHECK_FAILS(all[70].get(), dependency_failed);
  CHECK_FAILS(all[90].get(), size_mismatch);
  for (const std::uint64_t failed : {70U, 90U})
    std::fill_n(&expected[failed * 64], 64, std::byte{0});
  y.clear_failure();
  CHECK(holds(y, expected));
  CHECK(rt.stats().failed == 5);
}

}  // namespace
