#include "jit/launch_check.hpp"
#include "base/failure.hpp"

#include <algorithm>

namespace peerlane::jit {
namespace {

std::string text_of(Dim3 size) {
  const auto shown = [](std::uint64_t value) { return static_cast<std::int64_t>(value); };
  return fmt::format("{} x {} x {}", shown(size.x), shown(size.y), shown(size.z));
}

std::array<std::uint32_t, 3> check_extent(const char* what, Dim3 asked, std::uint64_t min,
                                          Dim3 max) {
  if (asked.x > max.x || asked.y > max.y || asked.z > max.z || asked.x < min || asked.y < min ||
      asked.z < min) {
    raise(Errc::invalid_argument, "the {} is {}; this device allows from {} to {}", what,
          text_of(asked), min, text_of(max));
  }
  return {static_cast<std::uint32_t>(asked.x), static_cast<std::uint32_t>(asked.y),
          static_cast<std::uint32_t>(asked.z)};
}

void set_cluster(backend::Geometry& geometry, Dim3 asked, const DeviceInfo& device,
                 const backend::Function& function) {
  if (!device.features.clusters) {
    raise(Errc::invalid_argument,
          "the cluster is {}, and {} ({}) has no clusters; leave it out, or use sm_90 or later",
          text_of(asked), device.name, device.architecture);
  }
  const Dim3 cluster = function.own_cluster.value_or(asked);
  if (asked != Dim3{} && asked != cluster) {
    raise(Errc::invalid_argument, "the cluster is {}; this kernel declares {}", text_of(asked),
          text_of(cluster));
  }
  const std::uint64_t max = function.own_cluster ? 255 : function.largest_cluster(geometry);
  const auto [x, y, z] = cluster;
  if (std::max({x, y, z}) > max || x * y * z > max || x * y * z == 0) {
    raise(Errc::invalid_argument, "the cluster is {}; with these blocks it may have from 1 to {}",
          text_of(cluster), max);
  }
  const auto& grid = geometry.grid;
  if (grid[0] % x != 0 || grid[1] % y != 0 || grid[2] % z != 0) {
    raise(Errc::invalid_argument,
          "the grid is {}; each size must be a multiple of the cluster's, {}",
          text_of({grid[0], grid[1], grid[2]}), text_of(cluster));
  }
  geometry.cluster = {static_cast<std::uint8_t>(x), static_cast<std::uint8_t>(y),
                      static_cast<std::uint8_t>(z)};
}

void set_cooperative(backend::Geometry& geometry, const DeviceInfo& device,
                     const backend::Function& function) {
  if (!device.features.cooperative_launch)
    raise(Errc::invalid_argument,
          "{} has no cooperative launch; split the kernel where it synchronises its grid",
          device.name);
  const std::uint64_t blocks =
      std::uint64_t{geometry.grid[0]} * geometry.grid[1] * geometry.grid[2];
  if (const std::uint64_t max = function.resident_blocks(geometry); blocks > max) {
    raise(Errc::invalid_argument,
          "the cooperative grid has {} blocks; at most {} of these can run at once", blocks, max);
  }
  geometry.cooperative = true;
}

}  // namespace

backend::Geometry check_shape(const Shape& shape, const DeviceInfo& device,
                              const backend::Function& function) {
  backend::Geometry geometry{check_extent("grid", shape.grid, 0, device.max_grid),
                             check_extent("block", shape.block, 1, device.max_block),
                             static_cast<std::uint32_t>(shape.shared_bytes)};
  const std::uint64_t threads = shape.block.x * shape.block.y * shape.block.z;
  if (threads > function.max_block_threads) {
    raise(Errc::invalid_argument, "a block has {} threads; this kernel allows at most {}", threads,
          function.max_block_threads);
  }
  if (shape.shared_bytes > function.max_dynamic_shared_bytes) {
    raise(Errc::invalid_argument,
          "a block asks for {} bytes of dynamic shared memory; this kernel may have at most {}",
          shape.shared_bytes, function.max_dynamic_shared_bytes);
  }
  if (shape.cluster != Dim3{} || function.needs_cluster)
    set_cluster(geometry, shape.cluster, device, function);
  if (shape.cooperative) set_cooperative(geometry, device, function);
  geometry.programmatic = shape.programmatic && device.features.programmatic_launch;
  return geometry;
}

}  // namespace peerlane::jit
