// Which memory the adapter reads and writes, and how often that is registered.
#include <fcntl.h>
#include <sys/mman.h>

#include "base/descriptor.hpp"
#include "tests/rdma/support.hpp"

namespace test::memory {
namespace {

TEST_CASE_FIXTURE(OnUcx, "pool memory is read and written in place, and registered once") {
  const pl::Buffer x = a.allocate(3 * mib);
  const pl::Buffer y = b.allocate(4 * mib);
  const pl::Buffer pinned = b.allocate(x.size(), {.pinned = true});
  const pl::Buffer blocks = x.blocks(256 * kib, std::vector{7U, 2U, 11U, 0U, 5U});
  const pl::Buffer ranges = y.ranges({3 * mib + 1, 17, mib}, {mib - 1, 20'000, 256 * kib - 19'999});
  for (const bool is_first : {true, false}) {
    CHECK(moves(x, y.slice(3, x.size())));
    CHECK(moves(blocks, ranges));
    CHECK(moves(x.slice(5, 1), y.slice(9, 1)));
    CHECK(moves(x, pinned));
    const tap::Log log = tap::take_log();
    CHECK(bytes_within(log, x) == 2 * x.size() + blocks.size() + 1);
    CHECK(bytes_within(log, y) == x.size() + blocks.size() + 1);
    CHECK(bytes_within(log, pinned) == x.size());
    CHECK(log.registrations.size() == (is_first ? 3 : 0));
  }
}

TEST_CASE_FIXTURE(OnUcx,
                  "each side stages a fine view by itself, in memory that is registered once") {
  const pl::Buffer x = a.allocate(2 * mib);
  const pl::Buffer y = b.allocate(2 * mib);
  CHECK(moves(comb(x), y.slice(0, mib)));
  tap::Log log = tap::take_log();
  CHECK((bytes_within(log, x) == 0 && bytes_within(log, y) == mib));
  CHECK(moves(x.slice(0, mib), comb(y)));
  log = tap::take_log();
  CHECK((bytes_within(log, x) == mib && bytes_within(log, y) == 0));
  for (int round = 0; round < 4; ++round) CHECK(moves(comb(x), comb(y)));
  CHECK(tap::take_log().registrations.size() <= 2);  // A pause may have let the two slabs go.
}

TEST_CASE_FIXTURE(OnUcx, "large wrapped memory moves in place, unless it is a file's") {
  Data source(4 * mib);
  Data target(source.size());
  const pl::Buffer x = a.wrap(source.data(), source.size());
  const pl::Buffer y = b.wrap(target.data(), target.size());
  CHECK(moves(x, y));
  const tap::Log log = tap::take_log();
  CHECK((bytes_within(log, x) == x.size() && bytes_within(log, y) == y.size()));

  const pl::ScratchDirectory scratch;
  pl::write_file(scratch.path("weights"), std::string(x.size(), 'w'));
  const pl::Descriptor file(open(scratch.path("weights").c_str(), O_RDONLY | O_CLOEXEC));
  void* const mapped = mmap(nullptr, x.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE, file.get(), 0);
  const pl::Buffer weights =
      a.wrap(mapped, x.size(), {mapped, [size = x.size()](void* all) { munmap(all, size); }});
  a.send(1, weights, to_b);
  CHECK(b.receive(1, y, from_a).get().route == pl::Route::ucx);
  CHECK((target == repeated(x.size(), 'w')));
  CHECK(bytes_within(tap::take_log(), weights) == 0);
}

TEST_CASE_FIXTURE(OnUcx, "exposed memory is read and written in place, and registered once") {
  Data owned = noise(200'000, 1);
  const pl::Buffer x = b.wrap(owned.data(), owned.size());
  const pl::Buffer y = a.allocate(x.size());
  const pl::Exposure exposure = two.expose("x", x, {.writable = true});
  const pl::Remote remote = one.remote("b", "x").get();
  a.get(remote, y).get();
  CHECK(holds(y, noise(200'000, 1)));
  a.write(y, noise(200'000, 2));
  a.put(y, remote).get();
  exposure.withdraw().get();
  CHECK((owned == noise(200'000, 2)));
  const tap::Log log = tap::take_log();
  CHECK((bytes_within(log, x) == 2 * x.size() && bytes_within(log, y) == 2 * y.size()));
  CHECK(std::ranges::count(log.registrations, extent_of(x), &tap::Registration::extent) == 1);
}

TEST_CASE_FIXTURE(OnUcx, "memory that the adapter refuses is staged, and not offered again") {
  const pl::Buffer x = a.allocate(6 * mib);
  const pl::Buffer y = b.allocate(x.size());
  tap::set({.refuses = [&](pl::Extent extent) { return extent.overlaps(extent_of(x)); }});
  const std::string said = stderr_of([&] { CHECK((moves(x, y) && moves(x, y))); });
  CHECK(said.find("ulimit -l") != std::string::npos);
  const tap::Log log = tap::take_log();
  CHECK(bytes_within(log, x) == 0);
  CHECK(std::ranges::count(log.registrations, extent_of(x), &tap::Registration::extent) == 1);
}

// For tools/check-rdma, whose adapter is in software and counts its packets.
TEST_CASE("the bytes cross the adapter, and no socket" * doctest::skip()) {
  const auto count = [](const char* file) { return std::stoull(pl::read_file(file)); };
  const char* const packets = "/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts";
  const char* const on_sockets = "/sys/class/net/lo/statistics/rx_bytes";
  OnUcx peers;
  const pl::Buffer x = peers.a.allocate(16 * mib);
  const pl::Buffer y = peers.b.allocate(x.size());
  std::uint64_t crossed = -count(packets);
  std::uint64_t beside = -count(on_sockets);
  CHECK(peers.moves(x, y));
  std::this_thread::sleep_for(100ms);  // The kernel keeps each reading of a counter for 10 ms.
  crossed += count(packets);
  beside += count(on_sockets);
  fmt::print("{} bytes took {} RDMA packets, and {} bytes on sockets\n", x.size(), crossed, beside);
  CHECK(crossed >= x.size() / 4096);
  CHECK(beside < x.size() / 100);
}

TEST_CASE("a link pins little memory" * doctest::skip()) {
  const auto pinned = [] {
    const std::string status = pl::read_file("/proc/self/status");
    return kib * std::stoull(status.substr(status.find("VmPin:") + 6));
  };
  const std::uint64_t before = pinned();
  const OnUcx peers;
  const std::uint64_t each = (pinned() - before) / 2;
  fmt::print("each end of a link pins {} KiB, with its first slab\n", each / kib);
  CHECK((each > 0 && each < 8 * mib));
}

}  // namespace
}  // namespace test::memory
