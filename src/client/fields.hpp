// The fields of the public structs that reach a node or Python. Their order is that of the node's
// protocol, and of the classes of peerlane._records.
#pragma once

#include <peerlane/peerlane.hpp>

#include "base/fields.hpp"

namespace peerlane {

BOOST_DESCRIBE_STRUCT(Dim3, (), (x, y, z))
BOOST_DESCRIBE_STRUCT(Shape, (), (grid, block, shared_bytes, cluster, cooperative, programmatic))
BOOST_DESCRIBE_STRUCT(MatrixProduct, (), (input, accumulator, m, n, k))
BOOST_DESCRIBE_STRUCT(Features, (),
                      (warp_size, warp_match, warp_reduce, cooperative_launch, clusters,
                       programmatic_launch, tensor_maps, wide_tensor_maps, wmma))
BOOST_DESCRIBE_STRUCT(DeviceInfo, (),
                      (name, model, uuid, architecture, memory_bytes, multiprocessors, max_grid,
                       max_block, max_block_threads, max_shared_bytes, features))
BOOST_DESCRIBE_STRUCT(KernelSource, (),
                      (source, name, defines, headers, include_paths, fast_math, line_info, target,
                       checked))
BOOST_DESCRIBE_STRUCT(RouteInfo, (), (route, reason))
BOOST_DESCRIBE_STRUCT(Report, (), (route, reason, bytes, time, mover, incarnation))
BOOST_DESCRIBE_STRUCT(PoolUsage, (), (allocations, bytes_in_use, padding_bytes, reserved_bytes))
BOOST_DESCRIBE_STRUCT(MemoryUsage, (), (device, pinned))
BOOST_DESCRIBE_STRUCT(Pending, (),
                      (operation, device, side, id, peer, age, waits_for, bytes, client))
BOOST_DESCRIBE_STRUCT(PeerInfo, (), (name, state, route, incarnation, address, reason))
BOOST_DESCRIBE_STRUCT(Tiled, (), (box))
BOOST_DESCRIBE_STRUCT(Im2col, (), (lower_corner, upper_corner, channels, pixels))
BOOST_DESCRIBE_STRUCT(WideIm2col, (), (lower_corner, upper_corner, channels, pixels, w128))
BOOST_DESCRIBE_STRUCT(TensorMapSpec, (),
                      (type, shape, strides, element_strides, interleave, swizzle, l2_promotion,
                       fill))

/// A tuple of references.
template <class Record>
auto fields_of(Record& record) {
  return with_fields<std::remove_const_t<Record>>(
      [&](auto... field) { return std::tie(record.*field.pointer...); });
}

}  // namespace peerlane
