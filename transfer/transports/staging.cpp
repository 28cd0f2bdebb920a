#include "transfer/transports/staging.hpp"

namespace peerlane::transfer {
namespace {

using backend::Space;

constexpr std::uint64_t no_limit = std::uint64_t{1} << 60;
constexpr std::uint64_t alignment = 256;

std::shared_ptr<backend::Context> home_of(std::span<const device::Site> sites) {
  const auto gpu = std::ranges::find_if(
      sites, [](const device::Site& site) { return !site.context->is_host(); });
  return (gpu != sites.end() ? *gpu : sites.front()).context;
}

}  // namespace

Staging::Staging(std::span<const device::Site> sites, const Limits& limits)
    : home_(home_of(sites)),
      max_stage_bytes(8 * std::min(limits.staging_bytes, no_limit)),
      pinned_(std::make_shared<memory::Pool>(home_, Space::pinned, no_limit, alignment)),
      pinned_stages_(
          std::make_shared<memory::Pool>(home_, Space::pinned, max_stage_bytes, alignment)) {
  for (const device::Site& site : sites) {
    if (site.context->is_host() || device_stages_.contains(site.context.get())) continue;
    device_stages_[site.context.get()] =
        std::make_shared<memory::Pool>(site.context, Space::device, max_stage_bytes, alignment,
                                       memory::Backing::exported, site.registry);
  }
}

void Staging::post(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  if (!allocator_) allocator_.emplace("pl-staging");
  allocator_->post(std::move(task));
}

std::shared_ptr<std::byte> stage_in(const std::shared_ptr<memory::Pool>& pool,
                                    std::uint64_t bytes) {
  Address block = 0;
  // Whatever the driver refuses, the half can still go in chunks.
  attempt([&] {
    if (bytes > pool->limit() || (block = pool->allocate(bytes)) != 0 ||
        (block = pool->squeeze_in(bytes)) != 0)
      return;
    pool->shed();
    block = pool->allocate(bytes);
  });
  return memory::hold(pool, block);
}

std::shared_ptr<std::byte> Staging::stage_on_host(std::uint64_t bytes) {
  const std::uint64_t size = round_up(bytes, alignment);
  const bool is_small = size <= RecentStages::max_bytes;
  std::shared_ptr<std::byte> stage = is_small ? recent_.reuse(size) : nullptr;
  if (stage) return stage;
  stage = stage_in(pinned_stages_, size);
  if (!stage) {
    recent_.clear();  // Even if it has none, another thread may just have made room in this way.
    stage = stage_in(pinned_stages_, size);
  }
  if (stage && is_small) recent_.add(stage, size);
  return stage;
}

void Staging::trim() noexcept {
  recent_.trim();
  for (const PoolPtr& each : {pinned_, pinned_stages_}) each->trim();
  for (const auto& [gpu, each] : device_stages_) each->trim();
}

}  // namespace peerlane::transfer
