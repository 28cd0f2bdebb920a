#include "base/shared_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <system_error>

#include "base/failure.hpp"

namespace peerlane {
namespace {

[[noreturn]] void refuse_sharing(const char* step, int error) {
  raise(Errc::unavailable, "shared memory cannot be {}: {}", step,
        std::generic_category().message(error));
}

}  // namespace

Descriptor make_shared_file(const char* label) {
  Descriptor file(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) refuse_sharing("made", errno);
  return file;
}

void grow_shared_file(const Descriptor& file, std::uint64_t bytes) {
  // Past this limit the system would answer with a signal.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur)
    refuse_sharing("made", EFBIG);
  if (ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) refuse_sharing("made", errno);
}

SharedMemory::SharedMemory(const Descriptor& file, std::uint64_t offset, std::uint64_t bytes,
                           Access access) {
  struct stat status {};
  const int seals = fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || fstat(file.get(), &status) != 0) refuse_sharing("mapped", errno);
  const auto size = static_cast<std::uint64_t>(status.st_size);
  if ((seals & F_SEAL_SHRINK) == 0 || offset > size || bytes > size - offset)
    refuse_sharing("mapped", EINVAL);
  void* const memory = mmap(nullptr, bytes, PROT_READ | (access == Access::write ? PROT_WRITE : 0),
                            MAP_SHARED, file.get(), static_cast<off_t>(offset));
  if (memory == MAP_FAILED) refuse_sharing("mapped", errno);
  extent_ = {address_of(memory), address_of(memory) + bytes};
}

SharedMemory::~SharedMemory() { munmap(pointer_to(extent_.begin), extent_.size()); }

}  // namespace peerlane
