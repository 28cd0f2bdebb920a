#include "backend/cuda/launch_chain.hpp"

#include "backend/cuda/function.hpp"
#include "backend/cuda/stream.hpp"

namespace peerlane::backend::cuda {

LaunchChain::LaunchChain(CUcontext context, std::span<const Launch> launches)
    : nodes_(launches.size()) {
  const Scope scope(context);
  CUgraph graph = nullptr;
  PEERLANE_CU(cuGraphCreate, &graph, 0);
  graph_ = {context, graph};
  for (std::size_t i = 0; i < nodes_.size(); ++i) {
    const DriverLaunch launch(launches[i]);
    nodes_[i].first = launches[i].function->module.shared_from_this();
    PEERLANE_CU(cuGraphAddKernelNode, &nodes_[i].handle, graph,
                i > 0 ? &nodes_[i - 1].handle : nullptr, i > 0 ? 1 : 0, &launch.node);
  }
  CUgraphExec executable = nullptr;
  PEERLANE_CU(cuGraphInstantiateWithFlags, &executable, graph, 0);
  executable_ = {context, executable};
}

void LaunchChain::rewrite(std::span<const Launch> launches) {
  for (std::size_t i = 0; i < nodes_.size(); ++i) {
    const DriverLaunch launch(launches[i]);
    PEERLANE_CU(cuGraphExecKernelNodeSetParams, executable_.get(), nodes_[i].handle, &launch.node);
    if (nodes_[i].latest.get() != &launches[i].function->module)
      nodes_[i].latest = launches[i].function->module.shared_from_this();
  }
}

void LaunchChain::launch(Stream& stream) {
  const Scope scope(executable_.context());
  PEERLANE_CU(cuGraphLaunch, executable_.get(), static_cast<CudaStream&>(stream).handle());
}

}  // namespace peerlane::backend::cuda
