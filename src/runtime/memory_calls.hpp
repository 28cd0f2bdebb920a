#pragma once

#include "runtime/local_service.hpp"
#include "runtime/memory_operations.hpp"
#include "runtime/streaming_write.hpp"

namespace peerlane::runtime {

/// Turns reads, writes and fills into operations, and submits them. Thread-safe.
class MemoryCalls {
 public:
  using View = detail::View;

  MemoryCalls(Scheduler& scheduler, scheduler::OperationStore& store, std::uint64_t view_pieces)
      : scheduler_(scheduler), store_(store), view_pieces_(view_pieces) {}

  // As `Hosting` has them. Each returns a reference for the caller's future.
  Operation* write(DeviceState& device, std::span<const detail::Written> parts, Stream stream);
  Operation* write_from(DeviceState& device, std::span<const View> parts, const ByteSource& source,
                        Tenant* tenant);
  Operation* read(DeviceState& device, std::span<const View> parts, Stream stream);
  Operation* read_into(View from, std::byte* to, Stream stream);
  Operation* read_streaming(DeviceState& device, std::span<const View> parts,
                            std::function<void(StreamingRead&)> opened, Tenant* tenant);
  Operation* fill(View to, std::span<const std::byte> pattern, Stream stream, Tenant* tenant);
  Operation* observe(View view, Stream stream);

  /// A read that has no host memory yet.
  Draft<HostCopyOperation> draft_read(View from);
  void give_block(HostCopyOperation& operation);

 private:
  void add_part(HostCopyOperation& operation, View view) const;
  template <class Fill>
  Operation* submit_with_block(Draft<HostCopyOperation> operation, Stream stream, Tenant* tenant,
                               Fill fill_part);
  void feed(StreamingWrite& write, std::span<const HostCopyOperation::Part> parts,
            const ByteSource& source);

  Scheduler& scheduler_;
  scheduler::OperationStore& store_;
  const std::uint64_t view_pieces_;
};

}  // namespace peerlane::runtime
