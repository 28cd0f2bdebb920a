// The operations that move bytes, and gates.
#pragma once

#include <peerlane/transfer.hpp>

#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "memory/host_block.hpp"
#include "runtime/operation.hpp"
#include "transfer/routes/route_table.hpp"

namespace peerlane::runtime {

struct GateOperation final : Operation {
  GateOperation(DeviceState& where, backend::FencePtr callers);
  [[nodiscard]] std::string describe() const override { return "the caller's stream"; }
};

/// A read or a write: copies between views of the device and a block of host memory.
struct HostCopyOperation final : Operation {
  struct Part {
    Selection view;
    std::uint64_t offset = 0;  ///< In the block.
    bool pinned = false;       ///< Whether the view is of host memory too.
  };

  HostCopyOperation(DeviceState& where, std::uint32_t direction) : Operation(where, direction) {}
  [[nodiscard]] std::string describe() const override;
  void issue(backend::Stream& stream) override;
  void stage(const transfer::Endpoint::Done& done) override;
  std::shared_ptr<const void> conclude() override;
  [[nodiscard]] std::vector<Bytes> bytes() const override;

  void add(Part part);

  boost::container::small_vector<Part, 1> parts;
  std::uint64_t block_bytes = 0;
  std::shared_ptr<std::byte> block;
  const char* name = work == Work::upload ? "write" : "read";
};

struct FillOperation final : Operation {
  FillOperation(DeviceState& where, Extent to) : Operation(where, Work::compute), extent(to) {}
  [[nodiscard]] std::string describe() const override;
  void issue(backend::Stream& stream) override;

  Extent extent;
  std::uint64_t pattern = 0;
};

/// A send or a receive. Of a pair, the send carries the copy: its device pushes.
struct TransferOperation final : Operation, transfer::Half {
  TransferOperation(DeviceState& where, Side which, std::uint64_t number, const Region& region,
                    Selection bytes, const TransferOptions& options);
  [[nodiscard]] std::string describe() const override;
  void issue(backend::Stream& stream) override;
  bool issue_with(backend::Stream& stream, kernels::Signal signal) override;
  void stage(const transfer::Endpoint::Done& done) override;
  std::shared_ptr<const void> conclude() override;
  transfer::Half* half() noexcept override { return this; }
  [[nodiscard]] Report report() const override;

  /// Called on the send, once the coordinator has chosen the route.
  void plan(TransferOperation& receive, transfer::Choice route);

  bool of_copy = false;
  transfer::Choice choice;
  const TransferOperation* target =
      nullptr;  ///< The receive, which lives until the copy has finished.
  Time paired;
  std::chrono::nanoseconds elapsed{};
};

}  // namespace peerlane::runtime
