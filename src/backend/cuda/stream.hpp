#pragma once

#include <optional>

#include "backend/backend.hpp"
#include "backend/cuda/callers_stream.hpp"
#include "backend/cuda/fence.hpp"
#include "backend/cuda/launch_chain.hpp"
#include "backend/cuda/owned.hpp"

namespace peerlane::backend::cuda {

/// A new stream of `context` that does not synchronise with stream 0.
OwnedStream create_stream(CUcontext context, bool is_urgent = false);

class CudaStream final : public Stream {
 public:
  CudaStream(OwnedStream own, EventPool& events)
      : context_(own.context()), events_(events), stream_(own.get()), own_(std::move(own)) {}
  /// Borrows one of the caller's.
  CudaStream(const CallersStream& callers, EventPool& events)
      : context_(callers.context()), events_(events), stream_(callers.handle()) {}

  void wait(const FencePtr& fence) override;
  FencePtr record() override;
  void copy(Address to, Extent from, Ends ends) override;
  void copy(const Box& box, Ends ends) override;
  void fill(Extent to, std::uint64_t pattern) override;
  void launch(const Launch& launch) override;
  std::shared_ptr<const Timestamp> stamp() override;
  void write_word(Address word, std::uint32_t value) override;
  void wait_for_word(Address word, std::uint32_t value) override;
  bool is_idle() override;
  void abandon() override { mark_stuck(context_, own_.release()); }
  bool launch_chain(std::span<const Launch, chain_length> launches) override;

  [[nodiscard]] CUstream handle() const noexcept { return stream_; }

 private:
  void fill_aligned(Extent to, std::uint64_t pattern, unsigned period);

  CUcontext context_;
  EventPool& events_;
  CUstream stream_;
  OwnedStream own_;
  std::uint64_t fences_ = 0;
  std::optional<LaunchChain> chain_;
};

}  // namespace peerlane::backend::cuda
