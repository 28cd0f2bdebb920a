#include "memory/host_copy.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

#include "base/thread.hpp"

namespace peerlane::memory {

void enqueue_copy(backend::Stream& stream, Direction direction, const Selection& view,
                  Address host) {
  view.for_each_piece([&](Rows rows, std::uint64_t offset) {
    stream.copy_with_host(direction, rows, host + offset);
  });
}

void copy_now(Direction direction, const Selection& view, Address host) noexcept {
  const bool in = direction == Direction::upload;
  view.for_each_run([&](Extent run, std::uint64_t offset) {
    std::memcpy(pointer_to(in ? run.begin : host + offset),
                pointer_to(in ? host + offset : run.begin), run.size());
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
