#include "transfer/transports/ipc/context.hpp"

#include <future>

#include "base/log.hpp"
#include "device/steps.hpp"
#include "transfer/transports/staging.hpp"

namespace peerlane::transfer {
namespace {

constexpr std::uint64_t max_unused_pinned_bytes = std::uint64_t{1} << 30;

std::string gpus_of(std::span<const device::Site> sites) {
  std::string all;
  for (const device::Site& site : sites) all += site.context->info().uuid + '\n';
  return all;
}

}  // namespace

IpcContext::IpcContext(std::span<const device::Site> sites, std::uint64_t max_stage_bytes,
                       std::uint64_t max_captured_bytes, Worker& callback_thread)
    : gpus(gpus_of(sites)),
      has_gpu(gpus.size() > sites.size()),
      can_push(std::ranges::any_of(
          sites, [](const device::Site& site) { return site.kernels != nullptr; })),
      loans(callback_thread) {
  for (const device::Site& site : sites) {
    backend::Context& context = *site.context;
    if (context.is_host() || probes_.contains(&context)) continue;
    const auto pool = [&](bool on_host, std::uint64_t limit) {
      return std::make_shared<memory::Pool>(
          site.context, on_host ? backend::Space::pinned : backend::Space::device, limit, 256,
          on_host ? memory::Backing::shared_host : memory::Backing::exported, site.registry);
    };
    const std::uint64_t captured = std::min(max_captured_bytes, context.info().memory_bytes);
    stages_[&context] = {pool(true, max_stage_bytes), pool(false, captured), pool(true, captured)};
    const Failure refusal = attempt([&] {
      Probes made{
          context.make_segment(backend::Segment::min_bytes), {}, std::make_unique<Probe>(context)};
      if (made.segment) {
        made.prober->write(made.segment->extent().begin);
        made.opened = made.segment->open();
      }
      probes_.emplace(&context, std::move(made));
    });
    if (refusal)
      log::warning(fmt::format("{} cannot share memory with peers on other GPUs: {}",
                               context.info().name, refusal->what()));
  }
}

void IpcContext::start() {
  const std::lock_guard lock(mutex_);
  if (!unmapper_) unmapper_.emplace("pl-ipc-unmap");
  if (!mapper_) mapper_.emplace("pl-ipc-map");
}

void IpcContext::stop() {
  if (mapper_) mapper_->stop();
  if (unmapper_) unmapper_->stop();
}

void IpcContext::trim() {
  std::unique_lock lock(mutex_);
  const bool has_started = unmapper_.has_value();
  lock.unlock();
  if (has_started) {
    std::promise<void> caught_up;
    const std::future<void> all_ended = caught_up.get_future();
    unmapper_->post([reached = std::make_shared<std::promise<void>>(std::move(caught_up))] {
      reached->set_value();
    });
    all_ended.wait();
  }
  lock.lock();
  std::vector<std::shared_ptr<const void>> due = std::exchange(due_at_trim_, {});
  std::erase_if(pinned_boards_, [&](auto& entry) {
    if (entry.first.use_count() > 1) return false;
    due.push_back(std::make_shared<std::decay_t<decltype(entry)>>(std::move(entry)));
    return true;
  });
  lock.unlock();
  unused_pinned_bytes_ = 0;
  due.clear();
  Loans::end_orphans();
  for (const auto& [gpu, each] : stages_) {
    for (const auto& pool : {each.on_host, each.captured, each.captured_on_host}) pool->trim();
  }
}

std::shared_ptr<std::byte> IpcContext::stage_on_host(const backend::Context& gpu,
                                                     std::uint64_t bytes) {
  return stage_in(stages_.at(&gpu).on_host, bytes);
}

std::shared_ptr<std::byte> IpcContext::captured_stage(const backend::Context& gpu,
                                                      std::uint64_t bytes, bool on_host) {
  const Stages& stages = stages_.at(&gpu);
  return stage_in(on_host ? stages.captured_on_host : stages.captured, bytes);
}

template <class Make>
auto IpcContext::pinned_until_trim(const backend::Context& context, Make make) {
  using Shared = decltype(make());
  if (context.is_host()) return with_late_end(make());
  if (unused_pinned_bytes_ >= max_unused_pinned_bytes)
    raise(Errc::resource_limit, "{} bytes that peers no longer use are still pinned; call trim()",
          unused_pinned_bytes_.load());
  const Shared memory = with_end_at_trim(make());
  return Shared(memory.get(), [this, kept = memory](auto* unused) mutable {
    unused_pinned_bytes_ += unused->extent().size();
    kept.reset();
  });
}

std::shared_ptr<const backend::Segment> IpcContext::make_host_relay(backend::Context& context,
                                                                    std::uint64_t bytes) {
  return pinned_until_trim(context, [&] { return context.make_host_segment(bytes); });
}

std::shared_ptr<const backend::Mapping> IpcContext::map_host_memory(backend::Context& context,
                                                                    const backend::Export& memory) {
  return pinned_until_trim(context,
                           [&] { return std::shared_ptr(context.map_host_segment(memory)); });
}

std::shared_ptr<OwnBoard> IpcContext::take_board() {
  const std::lock_guard lock(mutex_);
  for (const auto& [board, pin] : pinned_boards_) {
    if (board.use_count() > 1 || !board->is_released()) continue;
    new (&board->mapped.words()) Board{};
    return board;
  }
  Descriptor file = make_shared_file("peerlane-board");
  grow_shared_file(file, Board::bytes);
  return std::shared_ptr<OwnBoard>(new OwnBoard{std::move(file)});
}

void IpcContext::pin(const std::shared_ptr<const OwnBoard>& board, backend::Context& context) {
  if (!board) raise(Errc::unavailable, "the two share no board; check `ulimit -n`");
  const std::lock_guard turn(pinning_);
  std::unique_lock lock(mutex_);
  if (std::ranges::any_of(pinned_boards_, [&](const auto& entry) { return entry.first == board; }))
    return;
  lock.unlock();
  std::shared_ptr<void> pinned = context.pin(board->mapped.extent());
  lock.lock();
  pinned_boards_.emplace_back(std::const_pointer_cast<OwnBoard>(board), std::move(pinned));
}

IpcContext::Probes* IpcContext::probes_of(const backend::Context& context) {
  const auto found = probes_.find(&context);
  return found != probes_.end() ? &found->second : nullptr;
}

}  // namespace peerlane::transfer
