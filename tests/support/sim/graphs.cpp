// Graphs and their replays. One that is not captured is a row of kernels.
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
  const Nodes before = nodes.empty() ? Nodes{} : Nodes{nodes.size() - 1};
  *node = &nodes.emplace_back(CUgraphNode_st{launch_step(call, *launch), before});
}

void instantiate(Call& call, CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
  call.live(call.m.graphs, graph);
  *executable = create(call.m.executables);
  **executable = {*graph, graph, {}};
}

void destroy_executable(Call& call, CUgraphExec executable) {
  call.m.executables.erase(call.live(call.m.executables, executable));
}

void rewrite(Call& call, CUgraphExec executable, CUgraphNode node,
             const CUDA_KERNEL_NODE_PARAMS* launch) {
  call.live(call.m.graphs, call.live(call.m.executables, executable)->graph);
  Step& current =
      executable->copy.nodes.at(node->after.empty() ? 0 : *node->after.begin() + 1).step;
  own(call, node->step.function);
  own(call, current.function);
  current = launch_step(call, *launch);
}

/// Any order that the edges allow.
std::vector<Step> in_a_row(const CUgraph_st& graph, std::mt19937_64& random) {
  std::vector<std::size_t> lacking;
  std::vector<std::vector<std::size_t>> followers(graph.nodes.size());
  std::vector<std::size_t> ready;
  for (const CUgraphNode_st& node : graph.nodes) {
    if (node.after.empty()) ready.push_back(lacking.size());
    for (const std::size_t before : node.after) followers[before].push_back(lacking.size());
    lacking.push_back(node.after.size());
  }
  std::vector<Step> row;
  while (!ready.empty()) {
    if (ready.size() > 1) std::swap(ready[random() % ready.size()], ready.back());
    const std::size_t next = ready.back();
    ready.pop_back();
    row.push_back(graph.nodes[next].step);
    for (const std::size_t follower : followers[next]) {
      if (--lacking[follower] == 0) ready.push_back(follower);
    }
  }
  return row;
}

// Branches never run side by side, which a real driver does not promise either.
void launch_graph(Call& call, CUgraphExec executable, CUstream handle) {
  CUstream stream = call.own_stream(handle);
  call.illegal_in(stream->capture);
  const CUgraph_st& graph = call.live(call.m.executables, executable)->copy;
  std::vector<Step> row = in_a_row(graph, call.m.random);
  for (const Step& step : row) {
    if (step.function != nullptr && !is_loaded(step.function))
      call.violate("a graph whose kernel is unloaded", CUDA_ERROR_INVALID_HANDLE);
    if (step.word != 0 && allocation_at(step.word) == nullptr)
      call.violate("a graph whose word is freed");
  }
  if (row.empty()) return;
  // The replays of one executable do not overlap, and each keeps its user objects.
  if (const Mark& last = executable->last_replay; last && !*last)
    row.insert(row.begin(), {.wait = last});
  row.back().signal = executable->last_replay = std::make_shared<bool>(false);
  row.back().keeps = std::make_shared<std::vector<std::shared_ptr<void>>>(graph.user_objects);
  for (Step& step : row) enqueue(call, stream, std::move(step));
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
