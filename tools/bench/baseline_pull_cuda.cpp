#include <cstring>

#include "tools/bench/baseline_driver.hpp"
#include "tools/bench/baseline_pull.hpp"

namespace peerlane::bench {
namespace {

/// Calls a driver function that the library itself has no use for.
#define PEERLANE_CU_OTHER(name, version, ...)                                          \
  backend::cuda::check(reinterpret_cast<PFN_##name##_v##version>(                      \
                           backend::cuda::driver().find(#name, version))(__VA_ARGS__), \
                       #name)

class IpcMemory final : public PulledMemory {
 public:
  IpcMemory(const Device& device, std::uint64_t bytes, const std::string& name)
      : context_(context_of(device.allocate(1, {.pinned = true}))), is_own_(name.empty()) {
    const backend::cuda::Scope scope(context_);
    if (is_own_) {
      PEERLANE_CU(cuMemAlloc, &start_, bytes);
      own_ = {context_, start_};
      PEERLANE_CU_OTHER(cuIpcGetMemHandle, 4010, &handle_, start_);
    } else {
      name.copy(handle_.reserved, sizeof handle_.reserved);
      PEERLANE_CU_OTHER(cuIpcOpenMemHandle, 11000, &start_, handle_,
                        CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    }
  }
  ~IpcMemory() override {
    if (is_own_) return;
    attempt([&] { within([&] { PEERLANE_CU_OTHER(cuIpcCloseMemHandle, 4010, start_); }); });
  }

  [[nodiscard]] std::byte* data() const override {
    return static_cast<std::byte*>(pointer_to(start_));
  }
  [[nodiscard]] std::string name() const override {
    return {handle_.reserved, sizeof handle_.reserved};
  }
  void copy(std::byte* to, std::uint64_t offset, std::uint64_t bytes) override {
    PEERLANE_CU(cuMemcpyDtoDAsync, address_of(to), start_ + offset, bytes, stream_.get());
  }
  void wait() override { PEERLANE_CU(cuStreamSynchronize, stream_.get()); }
  void within(const std::function<void()>& calls) override {
    const backend::cuda::Scope scope(context_);
    calls();
  }

 private:
  CUcontext context_;
  bool is_own_;
  CUdeviceptr start_ = 0;
  backend::cuda::Owned<CUdeviceptr, &backend::cuda::Driver::cuMemFree> own_;
  CUipcMemHandle handle_{};
  backend::cuda::OwnedStream stream_ = backend::cuda::create_stream(context_);
};

}  // namespace

std::unique_ptr<PulledMemory> cuda_pulled_memory(const Device& device, std::uint64_t bytes,
                                                 const std::string& name) {
  return std::make_unique<IpcMemory>(device, bytes, name);
}

}  // namespace peerlane::bench
