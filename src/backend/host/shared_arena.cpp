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
  ArenaSegment(const Descriptor& file, std::uint64_t offset, std::uint64_t bytes)
      : file_(file), offset_(offset), memory_(file, offset, bytes, SharedMemory::Access::write) {}

  ~ArenaSegment() override {
    fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset_),
              static_cast<off_t>(memory_.extent().size()));
  }

  [[nodiscard]] Extent extent() const noexcept override { return memory_.extent(); }

  [[nodiscard]] Export open() const override {
    Descriptor copy(fcntl(file_.get(), F_DUPFD_CLOEXEC, 0));
    if (!copy) raise(Errc::resource_limit, "no descriptor is free; raise `ulimit -n`");
    return {std::move(copy), offset_, extent().size()};
  }

 private:
  const Descriptor& file_;
  std::uint64_t offset_;
  SharedMemory memory_;
};

struct ArenaMapping final : Mapping {
  explicit ArenaMapping(const Export& part)
      : memory(part.file, part.offset, part.bytes, SharedMemory::Access::read) {}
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
  return std::make_shared<ArenaSegment>(file_, std::exchange(size_, size_ + bytes), bytes);
}

std::unique_ptr<Mapping> map_segment(const Export& memory) {
  return std::make_unique<ArenaMapping>(memory);
}

}  // namespace peerlane::backend::host
