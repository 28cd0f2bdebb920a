#include "backend/host/grid_runner.hpp"

#include <algorithm>
#include <atomic>

#include "backend/host/block_runner.hpp"
#include "base/thread.hpp"

namespace peerlane::backend::host {

struct GridRunner::Grid {
  /// Takes runs of blocks until none is left.
  void work() {
    const std::uint64_t run = std::max<std::uint64_t>(1, blocks / (std::uint64_t{16} * width()));
    abi::Block block = pattern;
    for (std::uint64_t first = next.fetch_add(run); first < blocks; first = next.fetch_add(run)) {
      for (std::uint64_t i = first; i < std::min(blocks, first + run); ++i) {
        if (fault.load(std::memory_order_relaxed) != nullptr) return;
        block.index = {static_cast<unsigned>(i % block.grid.x),
                       static_cast<unsigned>(i / block.grid.x % block.grid.y),
                       static_cast<unsigned>(i / block.grid.x / block.grid.y)};
        if (const char* reason = run_block(entry, block)) fault = reason;
      }
    }
  }

  const abi::Entry& entry;
  abi::Block pattern;
  std::uint64_t blocks;
  std::atomic<std::uint64_t> next{0};
  std::atomic<const char*> fault{nullptr};
  unsigned helpers = 0;
};

GridRunner::~GridRunner() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  opened_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

unsigned GridRunner::width() noexcept { return std::min(usable_cores(), 32U); }

const char* GridRunner::run(const abi::Entry& entry, const Geometry& geometry,
                            std::span<const std::byte> arguments) {
  abi::Block pattern{};
  pattern.grid = {geometry.grid[0], geometry.grid[1], geometry.grid[2]};
  pattern.size = {geometry.block[0], geometry.block[1], geometry.block[2]};
  pattern.arguments = arguments.data();
  Grid grid{entry, pattern, std::uint64_t{pattern.grid.x} * pattern.grid.y * pattern.grid.z};
  if (grid.blocks == 1) {
    grid.work();
    return grid.fault;
  }

  std::unique_lock lock(mutex_);
  attempt([&] {  // Without helpers it is only slower.
    helpers_.reserve(width());
    while (helpers_.size() + 1 < width()) {
      helpers_.push_back(start_thread(thread_name_, [this] { help(); }));
    }
  });
  open_.push_back(&grid);
  opened_.notify_all();
  lock.unlock();
  grid.work();
  lock.lock();
  open_.remove(&grid);
  left_.wait(lock, [&] { return grid.helpers == 0; });
  return grid.fault;
}

void GridRunner::help() {
  std::unique_lock lock(mutex_);
  while (true) {
    opened_.wait(lock, [&] { return stopping_ || !open_.empty(); });
    if (stopping_) return;
    Grid& grid = *open_.front();
    ++grid.helpers;
    lock.unlock();
    grid.work();
    lock.lock();
    open_.remove(&grid);
    if (--grid.helpers == 0) left_.notify_all();
  }
}

}  // namespace peerlane::backend::host
