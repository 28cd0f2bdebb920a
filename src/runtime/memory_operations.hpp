// Reads, writes and fills.
#pragma once

#include "memory/host_block.hpp"
#include "runtime/local_memory.hpp"

namespace peerlane::runtime {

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
  void drive(const device::Done& done) override {
    stage(*this, {parts.data(), parts.size()}, {block}, done);
  }
  std::shared_ptr<const void> conclude(Time now) override;
  [[nodiscard]] std::vector<Bytes> bytes() const override;

  /// Throws `resource_limit` if it would take too many of the driver's copies, as `add` does.
  static void check(const DeviceState& where, const Part& part);
  /// Copies between `parts` and `block`, in the direction of the operation's work and outside its
  /// lanes. As `Stager::move`.
  static void stage(const Operation& operation, std::span<const Part> parts,
                    const memory::HostBlock& block, device::Done done);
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

}  // namespace peerlane::runtime
