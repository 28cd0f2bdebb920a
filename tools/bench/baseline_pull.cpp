#include "tools/bench/baseline_pull.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <cstring>
#include <random>
#include <system_error>

#include "base/descriptor.hpp"
#include "base/failure.hpp"
#include "base/spin.hpp"

namespace peerlane::bench {
namespace {

/// Its name goes as soon as the second process has it open.
class PosixMemory final : public PulledMemory {
 public:
  PosixMemory(std::uint64_t bytes, const std::string& name)
      : name_(name.empty() ? fmt::format("/peerlane-bench-{:x}", std::random_device()()) : name),
        bytes_(bytes) {
    if (!name_.starts_with("/peerlane-bench-"))
      raise(Errc::unavailable, "{} is not the benchmark's shared memory", quote(name));
    const Descriptor file(
        shm_open(name_.c_str(), name.empty() ? O_RDWR | O_CREAT | O_EXCL : O_RDWR, 0600));
    int error = file ? posix_fallocate(file.get(), 0, static_cast<off_t>(bytes)) : errno;
    if (error == 0) data_ = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    if (error == 0 && data_ == MAP_FAILED) error = errno;
    if (file && (error != 0 || !name.empty())) shm_unlink(name_.c_str());
    if (error != 0)
      raise(Errc::unavailable, "the baseline has no {} bytes in /dev/shm: {}", bytes,
            std::generic_category().message(error));
  }
  ~PosixMemory() override {
    shm_unlink(name_.c_str());
    munmap(data_, bytes_);
  }

  [[nodiscard]] std::byte* data() const override { return static_cast<std::byte*>(data_); }
  [[nodiscard]] std::string name() const override { return name_; }
  void copy(std::byte* to, std::uint64_t offset, std::uint64_t bytes) override {
    std::memcpy(to, data() + offset, bytes);
  }
  void wait() override {}

 private:
  std::string name_;
  std::uint64_t bytes_;
  void* data_ = MAP_FAILED;
};

void await_count(const std::atomic<std::uint64_t>& flag, std::uint64_t count) {
  for (Spinner spinner; flag < count;) {
    if (spinner.pause() > std::chrono::seconds(30))
      raise(Errc::peer_lost, "the other process has left the baseline");
  }
}

}  // namespace

std::unique_ptr<PulledMemory> host_pulled_memory(std::uint64_t bytes, const std::string& name) {
  return std::make_unique<PosixMemory>(bytes, name);
}

BarePull::BarePull([[maybe_unused]] const Device& device, std::uint64_t bytes,
                   const std::string& name)
    : flag_memory_(host_pulled_memory(sizeof(Flags), name.substr(0, name.find('\n')))) {
  const std::string own = name.substr(name.find('\n') + 1);
#ifdef PEERLANE_HAS_CUDA
  if (!device.info().uuid.empty()) memory_ = cuda_pulled_memory(device, bytes, own);
#endif
  if (!memory_) memory_ = host_pulled_memory(bytes, own);
}

void BarePull::await_pulls() const { await_count(flags().pulled, flags().offered); }

void BarePull::pull(std::byte* target, std::uint64_t slots, std::uint64_t bytes,
                    std::uint64_t stride, bool sustained) {
  memory_->within([&] {
    for (std::uint64_t slot = 0; slot < slots; ++slot) {
      await_count(flags().offered, ++taken_);
      memory_->copy(target + slot * stride, slot * stride, bytes);
      if (sustained && slot + 1 < slots) continue;
      memory_->wait();
      flags().pulled = taken_;
    }
  });
}

}  // namespace peerlane::bench
