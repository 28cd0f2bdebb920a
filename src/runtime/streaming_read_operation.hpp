#pragma once

#include "runtime/memory_operations.hpp"
#include "runtime/streaming_read.hpp"

namespace peerlane::runtime {

/// A read that takes no memory until its bytes are fetched.
struct StreamingReadOperation final : Operation, StreamingRead {
  StreamingReadOperation(DeviceState& where, std::function<void(StreamingRead&)> opened)
      : Operation(where, Work::download), on_open(std::move(opened)) {
    starts = Start::when_finished;
    is_streaming = true;
  }
  [[nodiscard]] std::string describe() const override;
  [[nodiscard]] std::uint64_t size() const override;
  void drive(const device::Done& done) override;

  [[nodiscard]] std::vector<std::uint64_t> part_sizes() const override;
  void fetch(std::size_t part, std::uint64_t offset, std::uint64_t bytes, Fetched done) override;
  void finish(const Failure& outcome) override { std::exchange(on_finish, {})(outcome); }

  std::vector<HostCopyOperation::Part> parts;
  std::function<void(StreamingRead&)> on_open;
  device::Done on_finish;
};

}  // namespace peerlane::runtime
