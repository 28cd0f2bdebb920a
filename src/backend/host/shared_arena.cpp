#include "backend/host/shared_arena.hpp"

#include <fcntl.h>

#include "base/failure.hpp"
#include "base/shared_memory.hpp"

namespace peerlane::backend::host {
namespace {

/// A multiple of every size of page.
constexpr std::uint64_t segment_unit = 64 << 10;

class ArenaSegment final : public Segment {
 public:
  ArenaSegment(SharedArena& arena, std::uint64_t offset, std::uint64_t bytes)
      : arena_(arena),
        offset_(offset),
        memory_(arena.file(), offset, bytes, SharedMemory::Access::write) {}
  ~ArenaSegment() override { arena_.free({offset_, offset_ + memory_.extent().size()}); }

  [[nodiscard]] Extent extent() const noexcept override { return memory_.extent(); }

  [[nodiscard]] Export open() const override {
    Descriptor copy(fcntl(arena_.file().get(), F_DUPFD_CLOEXEC, 0));
    if (!copy) raise(Errc::resource_limit, "no descriptor is free; raise `ulimit -n`");
    return export_of(std::move(copy), offset_, extent().size());
  }

 private:
  SharedArena& arena_;
  std::uint64_t offset_;
  SharedMemory memory_;
};

struct ArenaMapping final : Mapping {
  ArenaMapping(const Export& part, SharedMemory::Access access)
      : memory(part.files.front(), part.offset, part.bytes, access) {}
  [[nodiscard]] Extent extent() const noexcept override { return memory.extent(); }

  SharedMemory memory;
};

}  // namespace

std::shared_ptr<Segment> SharedArena::make_segment(std::uint64_t bytes) {
  if (bytes < segment_unit) return {};
  bytes = round_up(bytes, segment_unit);
  const std::lock_guard lock(mutex_);
  if (!file_) file_ = make_shared_file("peerlane-pool");
  grow_shared_file(file_, size_ + bytes);
  return std::make_shared<ArenaSegment>(*this, std::exchange(size_, size_ + bytes), bytes);
}

// A peer whose copy was too late to stop reads the hole, which fills it again. So each call also
// sweeps one of the others.
void SharedArena::free(Extent part) noexcept {
  const std::lock_guard lock(mutex_);
  auto hole = holes_.emplace(part.begin, part.end).first;
  if (const auto next = holes_.extract(part.end)) hole->second = next.mapped();
  if (hole != holes_.begin() && std::prev(hole)->second == part.begin) {
    std::prev(hole)->second = hole->second;
    hole = std::prev(holes_.erase(hole));
  }
  auto other = holes_.upper_bound(last_swept_);
  if (other == holes_.end()) other = holes_.begin();
  last_swept_ = other->first;
  for (const auto& [start, end] : {*hole, *other})
    fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(start),
              static_cast<off_t>(end - start));
}

std::unique_ptr<Mapping> map_segment(const Export& memory, SharedMemory::Access access) {
  if (memory.files.size() != 1) raise(Errc::unavailable, "it is no host memory");
  return std::make_unique<ArenaMapping>(memory, access);
}

}  // namespace peerlane::backend::host
