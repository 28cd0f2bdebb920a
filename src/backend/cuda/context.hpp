#pragma once

#include <memory>

#include "backend/backend.hpp"
#include "backend/cuda/fence.hpp"
#include "backend/cuda/owned.hpp"
#include "backend/cuda/pointer.hpp"
#include "backend/cuda/vmm.hpp"
#include "backend/host/shared_arena.hpp"

namespace peerlane::backend::cuda {

class CudaContext final : public Context {
 public:
  CudaContext(int ordinal, DeviceInfo info, bool private_context);

  [[nodiscard]] CUcontext handle() const noexcept { return hold_.context; }

  [[nodiscard]] const DeviceInfo& info() const noexcept override { return info_; }
  [[nodiscard]] std::uint32_t gpu_bit() const noexcept override { return bit_of(hold_.device); }
  void adopt_thread() noexcept override;
  void as_own_thread(const std::function<void()>& work) noexcept override {
    Scope::adopt_during(handle(), work);
  }
  std::unique_ptr<Stream> make_stream(std::function<void()> on_fence) override;
  std::unique_ptr<Stream> make_urgent_stream() override;
  std::unique_ptr<LaunchGraph> make_graph(std::span<const Launch> launches) override;
  Address allocate(Space space, std::uint64_t bytes) override;
  std::shared_ptr<Segment> allocate_virtual(Space space, std::uint64_t bytes) override;
  void share_pinned_with(const Context& other) override;
  void free(Space space, Extent extent) noexcept override;
  Inspection inspect(Extent extent) override;
  std::shared_ptr<ApplicationSegment> share(Extent extent, Sharing sharing) override;
  std::shared_ptr<void> pin(Extent extent) override;
  std::shared_ptr<Segment> make_segment(std::uint64_t bytes) override;
  std::unique_ptr<Mapping> map(const Export& memory) override;
  std::shared_ptr<Segment> make_host_segment(std::uint64_t bytes) override;
  std::unique_ptr<Mapping> map_host_segment(const Export& memory) override;
  bool may_reach(const std::string& uuid) override;
  RdmaWrites rdma_writes() override;
  void flush_rdma_writes() override;
  const char* enable_peer(Context& peer) override;
  void shun_peer(Context& peer) noexcept override;
  std::string recipe(const KernelSource& source) override;
  std::vector<std::string> system_includes() override;
  Image compile(const Unit& unit) override;
  std::unique_ptr<Module> load(const Image& image) override;
  std::unique_ptr<Module> adopt(NativeKernel native) override;
  TensorMap::Encoded encode(Address start, const TensorMapSpec& spec) override;
  void check(peerlane::Stream stream) override;
  FencePtr record(peerlane::Stream stream) override;
  void order(peerlane::Stream stream, const Fence& fence) override;
  void borrow(peerlane::Stream stream, const std::function<void(Stream&, bool)>& work) override;
  std::unique_ptr<Capture> capture(peerlane::Stream stream) override;
  void synchronize() noexcept override {
    in_scope_if_possible(handle(), driver().cuCtxSynchronize);
  }
  Failure fault() override;
  void check_not_stuck() override;

 private:
  /// A retained primary context, whose flags are the application's, or an own one.
  struct Hold {
    Hold(int ordinal, bool private_context);
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;
    ~Hold();

    CUdevice device = 0;
    CUcontext context = nullptr;
    bool owned;
  };

  [[nodiscard]] bool can_access(CUdevice other) const;
  /// Its own GPU, and then those of its peers.
  [[nodiscard]] std::vector<CUdevice> writers() const;

  int ordinal_;
  DeviceInfo info_;
  bool peer_access_is_off_;  ///< For machines where it hangs or faults.
  unsigned numa_nodes_ = 0;
  /// Of its NUMA node. None if that is unknown, or the only one.
  std::vector<unsigned> near_cpus_;
  Hold hold_;
  std::vector<Peer> peers_;  ///< Constant once the routes are known.
  std::vector<CUdevice> pinned_for_{hold_.device};
  VirtualMemory vmm_{hold_.context};
  host::SharedArena arena_;
  ClosedAllocations closed_;
  EventPool events_;
  OwnedStream idle_stream_;  ///< Never used, so that a query of it tells only of a fault.
};

}  // namespace peerlane::backend::cuda
