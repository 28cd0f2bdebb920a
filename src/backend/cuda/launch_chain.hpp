#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/backend.hpp"
#include "backend/cuda/owned.hpp"

namespace peerlane::backend::cuda {

/// A graph of kernels in a row. Rewriting a node costs a fraction of a launch, whatever the kernel,
/// and does not affect the graph's launches that are still queued.
///
/// One graph cannot run beside itself, so each stream has its own for the launches that it chains.
class LaunchChain final : public LaunchGraph {
 public:
  LaunchChain(CUcontext context, std::span<const Launch> launches);

  /// With as many as it has. Its context is current.
  void rewrite(std::span<const Launch> launches);
  void launch(Stream& stream) override;

 private:
  // No module may be unloaded while a node names its kernel.
  struct Node {
    CUgraphNode handle = nullptr;
    std::shared_ptr<const Module> first;
    std::shared_ptr<const Module> latest;
  };

  std::vector<Node> nodes_;
  Owned<CUgraph, &Driver::cuGraphDestroy> graph_;
  Owned<CUgraphExec, &Driver::cuGraphExecDestroy> executable_;
};

}  // namespace peerlane::backend::cuda
