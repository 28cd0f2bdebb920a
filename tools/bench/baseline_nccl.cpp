// NCCL's send and receive, each pair in a group of its own, with a rank for each GPU in this
// thread.
#include <array>
#include <cstdlib>

#include "base/shared_library.hpp"
#include "tools/bench/baseline_driver.hpp"

namespace peerlane::bench {
namespace {

using namespace backend::cuda;

/// Loaded at run time, and declared here so that the build does not need it.
class Nccl {
 public:
  explicit Nccl(const std::array<int, 2>& gpus) : ranks_(gpus[0] == gpus[1] ? 1 : 2) {
    library_.pin();
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);  // Its ranks meet through a socket, even in one process.
    call(library_.symbol<int (*)(void**, int, const int*)>("ncclCommInitAll")(communicators_.data(),
                                                                              ranks_, gpus.data()));
  }
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;
  ~Nccl() {
    for (void* communicator : communicators_) {
      if (communicator != nullptr) destroy_(communicator);
    }
  }

  void transfer(Address to, Address from, std::uint64_t bytes, CUstream receiver,
                CUstream sender) const {
    constexpr int type_bytes = 0;
    call(start_());
    call(send_(pointer_to(from), bytes, type_bytes, ranks_ - 1, communicators_[0], sender));
    call(receive_(pointer_to(to), bytes, type_bytes, 0, communicators_[ranks_ == 1 ? 0 : 1],
                  receiver));
    call(end_());
  }

 private:
  using Half = int (*)(void*, std::size_t, int, int, void*, CUstream);

  static const char* path() {
    const char* const named = std::getenv("PEERLANE_NCCL");
    return named != nullptr ? named : "libnccl.so.2";
  }

  void call(int result) const {
    if (result != 0)
      raise(Errc::unavailable, "NCCL failed: {}",
            library_.symbol<const char* (*)(int)>("ncclGetErrorString")(result));
  }

  SharedLibrary library_{path()};
  int (*start_)() = library_.symbol<int (*)()>("ncclGroupStart");
  int (*end_)() = library_.symbol<int (*)()>("ncclGroupEnd");
  int (*destroy_)(void*) = library_.symbol<int (*)(void*)>("ncclCommDestroy");
  Half send_ = library_.symbol<Half>("ncclSend");
  Half receive_ = library_.symbol<Half>("ncclRecv");
  int ranks_;
  std::array<void*, 2> communicators_{};
};

class NcclCopy final : public CopyBaseline {
 public:
  NcclCopy(const Buffer& source, const Buffer& target)
      : streams_(source, target),
        nccl_({attribute_of<int>(source, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL),
               attribute_of<int>(target, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)}) {}

  [[nodiscard]] const char* name() const override { return "NCCL send/recv"; }
  void copy(std::uint64_t offset, std::uint64_t bytes) override {
    nccl_.transfer(streams_.target + offset, streams_.source + offset, bytes, receiver(),
                   streams_.copier.get());
  }
  void wait() override { PEERLANE_CU(cuStreamSynchronize, receiver()); }

 private:
  [[nodiscard]] CUstream receiver() const {
    return (streams_.from == streams_.to ? streams_.copier : streams_.consumer).get();
  }

  Fences streams_;
  Scope scope_{streams_.from};
  Nccl nccl_;
};

}  // namespace

std::unique_ptr<CopyBaseline> nccl_baseline(const Buffer& source, const Buffer& target) {
  for (const Buffer* side : {&source, &target}) {
    if (is_on_host(*side) || side->device().info().name.ends_with("/private"))
      raise(Errc::unavailable, "it needs the primary contexts of GPUs");
  }
  return std::make_unique<NcclCopy>(source, target);
}

}  // namespace peerlane::bench
