#include "memory/slab_source.hpp"

#include <thread>

#include "base/log.hpp"
#include "base/ownership.hpp"

namespace peerlane::memory {

Slab SlabSource::allocate(std::uint64_t bytes) {
  assert(HotLocks::holds_none());
  if (backing_ == Backing::shared_host) {
    const auto segment = context_->make_host_segment(bytes);
    if (!segment) return {};
    registry_->add(segment->extent(), segment, true);
    return {{segment->extent().begin, segment->extent().begin + bytes}, true};
  }
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
    Address start = 0;
    // Whatever is wrong, the plain allocation either works or says it.
    const Failure refusal = attempt([&] { start = allocate_preferred(bytes); });
    if (start != 0) return {{start, start + bytes}};
    const bool is_full = refusal && refusal->code() == Errc::out_of_memory;
    if (is_full && backing_ == Backing::exported && registry_->is_draining()) continue;
    start = context_->allocate(space_, bytes);
    if (start == 0) return {};
    registry_->add({start, start + bytes}, nullptr, false);
    if (refusal && !was_refused_.test_and_set()) report(refusal);
    return {{start, start + bytes}, !context_->is_host()};
  }
}

Address SlabSource::allocate_preferred(std::uint64_t bytes) {
  if (backing_ == Backing::plain) return 0;
  auto segment = backing_ == Backing::exported ? context_->make_segment(bytes) : nullptr;
  const bool is_exportable = segment != nullptr;
  if (!segment) segment = context_->allocate_virtual(space_, bytes);
  if (!segment) return 0;
  registry_->add(segment->extent(), segment, is_exportable);
  return segment->extent().begin;
}

void SlabSource::report(const Failure& refusal) {
  const std::string& device = context_->info().name;
  if (backing_ == Backing::exported) {
    log::warning(
        fmt::format("{} gave no memory that peers can map, so theirs is a slower way to it: {}",
                    device, refusal->what()));
  } else {
    const bool is_pinned = space_ == backend::Space::pinned;
    const std::string message =
        fmt::format("{} gave no {}VMM memory, so only trim() frees what it gave instead: {}",
                    device, is_pinned ? "pinned " : "", refusal->what());
    is_pinned ? log::info(message) : log::warning(message);
  }
}

void SlabSource::free(Extent slab) noexcept {
  assert(!HotLocks::holds(HotLock::scheduler));
  if (!registry_->remove(slab.begin)) context_->free(space_, slab);
}

}  // namespace peerlane::memory
