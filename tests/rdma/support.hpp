#pragma once

#include "tests/peers/support.hpp"
#include "tests/rdma/tap.hpp"

namespace test {

/// Two runtimes whose UCX link is open in both directions, and an empty log.
struct OnUcx : Linked {
  explicit OnUcx(const std::function<void(pl::RuntimeOptions&)>& change =
                     [](pl::RuntimeOptions&) {})
      : Linked(change) {
    REQUIRE(arrives(one, "a", two, "b", 100, pl::Route::ucx));
    REQUIRE(arrives(two, "b", one, "a", 100, pl::Route::ucx));
    tap::take_log();
  }
  OnUcx(const OnUcx&) = delete;
  OnUcx& operator=(const OnUcx&) = delete;
  ~OnUcx() { tap::set({}); }

  /// Whether new bytes arrive whole, by `route`.
  bool moves(const pl::Buffer& from, const pl::Buffer& to, pl::Route route = pl::Route::ucx) {
    const Data data = noise(from.size(), ++seed);
    from.device().write(from, data);
    const pl::Transfer sent = from.device().send(1, from, to_b);
    report = to.device().receive(1, to, from_a).get();
    return sent.get().route == route && holds(to, data);
  }

  std::uint64_t seed = 0;
  pl::Report report;
};

inline pl::Extent extent_of(const pl::Buffer& all) {
  return {pl::address_of(all.address()), pl::address_of(all.address()) + all.size()};
}

/// How many bytes the log's reads have taken from that buffer, or put there.
inline std::uint64_t bytes_within(const tap::Log& log, const pl::Buffer& all) {
  std::uint64_t bytes = 0;
  for (const tap::Read& read : log.reads)
    bytes += read.to.within(extent_of(all)).size() + read.from.within(extent_of(all)).size();
  return bytes;
}

/// Half of it, in runs too short to be read one by one.
inline pl::Buffer comb(const pl::Buffer& all) {
  return all.strided({all.size() / 512}, {512}, 256);
}

}  // namespace test
