#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "runtime/memory_operations.hpp"

namespace peerlane::runtime {

/// A write that takes its place in the order before its bytes have come. The thread that posted it
/// then adds them in chunks, which wait in memory until it has started.
class StreamingWrite final : public Operation {
 public:
  static constexpr std::uint64_t chunk_bytes = std::uint64_t{4} << 20;

  struct Chunk {
    memory::HostBlock block;
    std::vector<HostCopyOperation::Part> parts;
  };

  StreamingWrite(DeviceState& where, std::uint64_t bytes)
      : Operation(where, Work::upload), bytes_(bytes) {
    starts = Start::when_finished;
    is_streaming = true;
  }
  [[nodiscard]] std::string describe() const override;
  [[nodiscard]] std::uint64_t size() const override { return bytes_; }
  void drive(const device::Done& done) override;
  std::shared_ptr<const void> conclude(Time now) override;

  // The posting thread's, under no lock.
  /// Once it has started, this waits while the device is several chunks behind.
  void add(Chunk chunk);
  /// No more will be added. If some are missing, it has been failed first.
  void end();

 private:
  /// Under the mutex.
  void start_copies();
  void copied(const Failure& outcome);
  /// May end this object.
  void finish_if_done(std::unique_lock<std::mutex>& lock);

  const std::uint64_t bytes_;
  std::mutex mutex_;  ///< May be taken inside the scheduler's lock.
  std::condition_variable room_;
  std::deque<Chunk> waiting_;
  unsigned copying_ = 0;  ///< Chunks.
  bool has_ended_ = false;
  Failure copy_failure_;
  device::Done on_finish_;  ///< Set while it runs.
};

}  // namespace peerlane::runtime
