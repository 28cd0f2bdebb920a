#pragma once

#include <array>
#include <memory>
#include <span>

#include "backend/backend.hpp"
#include "backend/cuda/owned.hpp"

namespace peerlane::backend::cuda {

/// A graph of kernels in a row, rewritten for each use. Rewriting a node costs a fraction of a
/// launch, whatever the kernel, and does not affect the graph's launches that are still queued.
///
/// One graph cannot run beside itself, so each stream has its own.
class LaunchChain {
 public:
  using Launches = std::span<const Launch, Stream::chain_length>;

  /// `context` is current, here and in `run`.
  LaunchChain(CUcontext context, Launches launches);

  /// If it throws, nothing was launched.
  void run(Launches launches, CUstream stream);

 private:
  // No module may be unloaded while a node names its kernel.
  struct Node {
    CUgraphNode handle = nullptr;
    std::shared_ptr<const Module> first;
    std::shared_ptr<const Module> latest;
  };

  std::array<Node, Stream::chain_length> nodes_;
  Owned<CUgraph, &Driver::cuGraphDestroy> graph_;
  Owned<CUgraphExec, &Driver::cuGraphExecDestroy> executable_;
};

}  // namespace peerlane::backend::cuda
