#pragma once

#include "runtime/operations.hpp"
#include "runtime/tap.hpp"

namespace peerlane::runtime {

/// A read that takes no memory until its bytes are fetched.
struct TapOperation final : Operation, Tap {
  TapOperation(DeviceState& where, std::function<void(Tap&)> opened)
      : Operation(where, Work::download), on_open(std::move(opened)) {
    staged = is_tap = true;
  }
  [[nodiscard]] std::string describe() const override;
  [[nodiscard]] std::uint64_t size() const override;
  void stage(const transfer::Endpoint::Done& done) override;

  [[nodiscard]] std::vector<std::uint64_t> part_sizes() const override;
  void fetch(std::size_t part, std::uint64_t offset, std::uint64_t bytes, Fetched done) override;
  void finish(const Failure& outcome) override { std::exchange(on_finish, {})(outcome); }

  std::vector<HostCopyOperation::Part> parts;
  std::function<void(Tap&)> on_open;
  transfer::Endpoint::Done on_finish;
};

}  // namespace peerlane::runtime
