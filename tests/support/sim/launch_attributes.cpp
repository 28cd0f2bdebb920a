// Launch attributes and occupancy. The attributes are checked and counted; the blocks of a cluster
// or a cooperative grid still run each by itself.
#include "tests/support/sim/machine.hpp"

namespace sim {
namespace {

int blocks_on_one(unsigned threads, std::size_t shared_bytes) {
  return static_cast<int>(std::min<std::size_t>(
      {32, 2048 / threads, (max_shared_bytes + 1024) / (shared_bytes + 1024)}));
}

int resident(const CUlaunchConfig& config) {
  return multiprocessors * blocks_on_one(config.blockDimX * config.blockDimY * config.blockDimZ,
                                         config.sharedMemBytes);
}

/// Its blocks; 1 without the attribute.
int checked_cluster(const Call& call, CUfunction function, const CUlaunchConfig& config) {
  for (const CUlaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    if (attribute.id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) continue;
    const auto [x, y, z] = attribute.value.clusterDim;
    const auto blocks = static_cast<int>(x * y * z);
    if (blocks == 0 || blocks > own(call, function).largest_cluster ||
        config.gridDimX % x + config.gridDimY % y + config.gridDimZ % z != 0)
      call.violate("a cluster beyond the limits");
    return blocks;
  }
  return 1;
}

void active_blocks(Call& call, int* blocks, CUfunction function, int threads,
                   std::size_t shared_bytes) {
  own(call, function);
  *blocks = blocks_on_one(static_cast<unsigned>(threads), shared_bytes);
}

void active_clusters(Call& call, int* clusters, CUfunction function, const CUlaunchConfig* config) {
  *clusters = resident(*config) / checked_cluster(call, function, *config);
}

void largest_cluster(Call& call, int* blocks, CUfunction function, const CUlaunchConfig* config) {
  *blocks = std::min(own(call, function).largest_cluster, resident(*config));
}

void launch_with_attributes(Call& call, const CUlaunchConfig* config, CUfunction function,
                            void** each, void** packed) {
  CUstream stream = call.own_stream(config->hStream);
  const int cluster = checked_cluster(call, function, *config);
  for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE && attribute.value.cooperative != 0) {
      if (std::int64_t{config->gridDimX} * config->gridDimY * config->gridDimZ > resident(*config))
        call.violate("a cooperative grid that does not fit");
      ++call.m.calls["cooperative"];
    } else if (architecture_of(stream->context->gpu) < 90) {
      call.violate("an attribute that this GPU lacks");
    } else if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      ++call.m.calls["cluster of " + std::to_string(cluster)];
    } else if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      call.m.calls["programmatic"] +=
          attribute.value.programmaticStreamSerializationAllowed != 0 ? 1 : 0;
    }
  }
  enqueue(call, stream,
          launch_step(call, {function, config->gridDimX, config->gridDimY, config->gridDimZ,
                             config->blockDimX, config->blockDimY, config->blockDimZ,
                             config->sharedMemBytes, each, packed, nullptr, nullptr}));
}

}  // namespace

EntryPoints attribute_entry_points() {
  return {SIM_EXPORT(cuOccupancyMaxActiveBlocksPerMultiprocessor, 6050, active_blocks),
          SIM_EXPORT(cuOccupancyMaxActiveClusters, 11070, active_clusters),
          SIM_EXPORT(cuOccupancyMaxPotentialClusterSize, 11070, largest_cluster),
          SIM_EXPORT(cuLaunchKernelEx, 11060, launch_with_attributes)};
}

}  // namespace sim
