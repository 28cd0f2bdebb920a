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
  [[nodiscard]] std::uint64_t size() const override;
  void issue(backend::Stream& stream) override;
  void stage(const transfer::Endpoint::Done& done) override;
  std::shared_ptr<const void> conclude(Time now) override;
  [[nodiscard]] std::vector<Bytes> bytes() const override;

  /// Throws `resource_limit` if it would take too many of the driver's copies, as `add` does.
  static void check(const DeviceState& where, const Part& part);
  void add(Part part);
  [[nodiscard]] backend::Ends ends() const;

  boost::container::small_vector<Part, 1> parts;
  std::uint64_t block_bytes = 0;
  std::shared_ptr<std::byte> block;
  const char* name = work == Work::upload ? "write" : "read";
};

struct FillOperation final : Operation {
  FillOperation(DeviceState& where, Selection to)
      : Operation(where, Work::compute), view(std::move(to)) {}
  [[nodiscard]] std::string describe() const override;
  [[nodiscard]] std::uint64_t size() const override { return view.size(); }
  void issue(backend::Stream& stream) override;

  Selection view;
  std::uint64_t pattern = 0;
};

/// A send or a receive. Of a pair, the send carries the copy: its device pushes.
struct TransferOperation : Operation, transfer::Half {
  TransferOperation(DeviceState& where, Side which, std::uint64_t number, backend::Reach memory,
                    Selection bytes, const TransferOptions& options);
  [[nodiscard]] std::string describe() const override;
  [[nodiscard]] std::uint64_t size() const override { return view.size(); }
  void issue(backend::Stream& stream) override;
  bool issue_with(backend::Stream& stream, kernels::Signal signal) override;
  void list_copies(Copies& copies) const override;
  [[nodiscard]] kernels::Copy only_copy() const override;
  void stage(const transfer::Endpoint::Done& done) override;
  std::shared_ptr<const void> conclude(Time now) override;
  transfer::Half* half() noexcept override { return this; }
  [[nodiscard]] Report report() const override;

  /// Called on the send, once the coordinator has chosen the route. Returns why it cannot be done.
  Failure plan(TransferOperation& receive, transfer::Choice route);
  /// Notes what packs or unpacks the view of `half`, one of the two. Returns why that cannot be
  /// done.
  Failure plan_packing(const TransferOperation& half);
  Failure note(const transfer::Copier& copier, const transfer::Plan& step);
  [[nodiscard]] backend::Ends ends() const;

  bool of_copy = false;
  /// Until its server issues it by itself, that of a copy that may share a kernel is `kernel`.
  Mover mover = Mover::copy;
  transfer::Plan alone;
  transfer::Choice choice;
  const char* without_kernels = nullptr;  ///< Why there is none, if one would have been faster.
  /// The receive, which lives until the copy has finished.
  const TransferOperation* target = nullptr;
  Time paired;
  std::chrono::nanoseconds elapsed{};
};

}  // namespace peerlane::runtime
