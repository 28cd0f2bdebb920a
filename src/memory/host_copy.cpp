#include "memory/host_copy.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <vector>

#include "base/failure.hpp"
#include "base/thread.hpp"

namespace peerlane::memory {

void copy_now(const Selection& to, const Selection& from) noexcept {
  for_each_box(to, from, copy_on_host);
}

void fill_now(const Selection& to, std::uint64_t pattern) noexcept {
  to.for_each_run([&](Extent run) {
    fill_on_host(run, pattern);
    pattern = std::rotr(pattern, static_cast<int>(run.size() % 8 * 8));
  });
}

void copy_in_parallel(std::byte* to, std::span<const std::byte> from) {
  constexpr std::size_t share = std::size_t{4} << 20;
  std::atomic<std::size_t> next{0};
  const auto work = [&] {
    for (std::size_t at = next.fetch_add(share); at < from.size(); at = next.fetch_add(share)) {
      std::memcpy(to + at, &from[at], std::min(share, from.size() - at));
    }
  };
  std::vector<std::thread> helpers;
  const std::size_t threads = std::min<std::size_t>({from.size() / share, usable_cores(), 12});
  attempt([&] {  // Without helpers it is only slower.
    if (threads > 1) helpers.reserve(threads);
    while (helpers.size() + 1 < threads) helpers.push_back(start_thread("pl-write", work));
  });
  work();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace peerlane::memory
