// Graphs that are a row of kernels.
#include "tests/support/sim/machine.hpp"

namespace sim {
namespace {

void new_graph(Call& call, CUgraph* graph, unsigned /*flags*/) { *graph = create(call.m.graphs); }
void destroy_graph(Call& call, CUgraph graph) {
  call.m.graphs.erase(call.live(call.m.graphs, graph));
}

void add_kernel(Call& call, CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                std::size_t count, const CUDA_KERNEL_NODE_PARAMS* launch) {
  auto& nodes = call.live(call.m.graphs, graph)->nodes;
  if (count != (nodes.empty() ? 0 : 1) || (count == 1 && *after != &nodes.back())) {
    call.violate("a node that is free to overtake the one before it");
  }
  *node = &nodes.emplace_back(CUgraphNode_st{launch->func, launch_step(call, *launch)});
}

void instantiate(Call& call, CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
  call.live(call.m.graphs, graph);
  *executable = create(call.m.executables);
  (*executable)->graph = graph;
  for (CUgraphNode_st& node : graph->nodes) (*executable)->nodes[&node] = node;
}

void destroy_executable(Call& call, CUgraphExec executable) {
  call.m.executables.erase(call.live(call.m.executables, executable));
}

void rewrite(Call& call, CUgraphExec executable, CUgraphNode node,
             const CUDA_KERNEL_NODE_PARAMS* launch) {
  call.live(call.m.graphs, call.live(call.m.executables, executable)->graph);
  CUgraphNode_st& current = executable->nodes.at(node);
  own(call, node->function);
  own(call, current.function);
  current = {launch->func, launch_step(call, *launch)};
}

void launch_graph(Call& call, CUgraphExec executable, CUstream handle) {
  CUstream stream = call.own_stream(handle);
  for (CUgraphNode_st& node : call.live(call.m.executables, executable)->graph->nodes) {
    own(call, executable->nodes[&node].function);
    enqueue(call, stream, executable->nodes[&node].step);
  }
}

}  // namespace

EntryPoints graph_entry_points() {
  return {SIM_EXPORT(cuGraphCreate, 10000, new_graph),
          SIM_EXPORT(cuGraphDestroy, 10000, destroy_graph),
          SIM_EXPORT(cuGraphAddKernelNode, 12000, add_kernel),
          SIM_EXPORT(cuGraphInstantiateWithFlags, 11040, instantiate),
          SIM_EXPORT(cuGraphExecDestroy, 10000, destroy_executable),
          SIM_EXPORT(cuGraphExecKernelNodeSetParams, 12000, rewrite),
          SIM_EXPORT(cuGraphLaunch, 10000, launch_graph)};
}

}  // namespace sim
