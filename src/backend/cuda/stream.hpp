#pragma once

#include <optional>

#include "backend/backend.hpp"
#include "backend/cuda/fence.hpp"
#include "backend/cuda/launch_chain.hpp"
#include "backend/cuda/owned.hpp"

namespace peerlane::backend::cuda {

/// A new stream of `context` that does not synchronise with stream 0.
OwnedStream create_stream(CUcontext context);

class CudaStream final : public Stream {
 public:
  CudaStream(CUcontext context, EventPool& events)
      : context_(context), events_(events), stream_(create_stream(context)) {}

  void wait(const FencePtr& fence) override;
  FencePtr record() override;
  void copy(Address to, Extent from, Ends ends) override;
  void copy(const Box& box, Ends ends) override;
  void fill(Extent to, std::uint64_t pattern) override;
  void launch(const Launch& launch) override;
  std::shared_ptr<const Timestamp> stamp() override;
  void abandon() override { mark_stuck(context_, stream_.release()); }
  bool launch_chain(LaunchChain::Launches launches) override;

 private:
  void fill_aligned(Extent to, std::uint64_t pattern, unsigned period);

  CUcontext context_;
  EventPool& events_;
  OwnedStream stream_;
  std::uint64_t fences_ = 0;
  std::optional<LaunchChain> chain_;
};

}  // namespace peerlane::backend::cuda
