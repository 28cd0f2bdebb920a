// The allocator behind `peerlane.torch.mem_pool()`. PyTorch finds these two functions by name.
#include <array>
#include <map>
#include <mutex>

#include "backend/open.hpp"
#include "base/log.hpp"

namespace peerlane::python {
namespace {

struct Allocations {
  std::mutex mutex;
  std::map<int, std::shared_ptr<backend::Context>> contexts;
  std::map<Address, std::pair<backend::Context*, std::shared_ptr<backend::Segment>>> segments;
};

/// Never destroyed, since PyTorch may free at any point of the exit.
Allocations& allocations() {
  static auto* const instance = new Allocations;
  return *instance;
}

Address allocate_mappable(std::uint64_t bytes, int gpu) {
  Allocations& all = allocations();
  const std::lock_guard lock(all.mutex);
  std::shared_ptr<backend::Context>& context = all.contexts[gpu];
  if (!context) context = backend::open(std::array{fmt::format("cuda:{}", gpu)}).front();
  const auto segment = context->make_segment(std::max(bytes, backend::Segment::min_bytes));
  if (!segment) raise(Errc::unavailable, "cuda:{} has no memory that other processes can map", gpu);
  return all.segments.try_emplace(segment->extent().begin, context.get(), segment).first->first;
}

}  // namespace

/// Null makes PyTorch free its cache and try again, and then raise its out-of-memory error.
extern "C" [[gnu::visibility("default")]] void* peerlane_torch_allocate(std::size_t bytes, int gpu,
                                                                        void* /*stream*/) {
  Address start = 0;
  const Failure failure = attempt([&] { start = allocate_mappable(bytes, gpu); });
  if (failure && failure->code() != Errc::out_of_memory) log::warning(failure->what());
  return pointer_to(start);
}

/// PyTorch takes it that a free waits for running kernels, as `cudaFree` does.
extern "C" [[gnu::visibility("default")]] void peerlane_torch_free(void* start,
                                                                   std::size_t /*bytes*/,
                                                                   int /*gpu*/, void* /*stream*/) {
  std::unique_lock lock(allocations().mutex);
  const auto freed = allocations().segments.extract(address_of(start));
  lock.unlock();
  if (freed) freed.mapped().first->synchronize();
}

}  // namespace peerlane::python
