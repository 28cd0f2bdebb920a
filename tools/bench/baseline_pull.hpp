// A hand-written pull between two processes of one machine: the receiver maps the sender's buffer
// and copies from it, and each polls a flag in shared host memory.
#pragma once

#include <peerlane/peerlane.hpp>

#include <atomic>
#include <functional>
#include <memory>
#include <string>

namespace peerlane::bench {

/// Memory that another process maps: a GPU's by an IPC handle, a host's as POSIX shared memory.
class PulledMemory {
 public:
  PulledMemory() = default;
  PulledMemory(const PulledMemory&) = delete;
  PulledMemory& operator=(const PulledMemory&) = delete;
  virtual ~PulledMemory() = default;

  [[nodiscard]] virtual std::byte* data() const = 0;
  /// What the other process opens it by.
  [[nodiscard]] virtual std::string name() const = 0;
  /// Starts a copy from it.
  virtual void copy(std::byte* to, std::uint64_t offset, std::uint64_t bytes) = 0;
  virtual void wait() = 0;
  /// Runs `calls` with its context current.
  virtual void within(const std::function<void()>& calls) { calls(); }
};

/// New memory if `name` is empty, else the other process's.
std::unique_ptr<PulledMemory> host_pulled_memory(std::uint64_t bytes, const std::string& name);
std::unique_ptr<PulledMemory> cuda_pulled_memory(const Device& device, std::uint64_t bytes,
                                                 const std::string& name);

class BarePull {
 public:
  /// The sender's side, or with its `name()` the receiver's. Throws `unavailable`.
  BarePull(const Device& device, std::uint64_t bytes, const std::string& name = {});

  [[nodiscard]] std::string name() const { return flag_memory_->name() + '\n' + memory_->name(); }
  [[nodiscard]] std::byte* source() const { return memory_->data(); }

  // The sender's. Each offer is of the next slot.
  void offer() { ++flags().offered; }
  void await_pulls() const;

  /// The receiver's: pulls so many slots into `target`, each once it is offered. It answers each,
  /// or if `sustained` only the last.
  void pull(std::byte* target, std::uint64_t slots, std::uint64_t bytes, std::uint64_t stride,
            bool sustained);

 private:
  struct Flags {
    alignas(128) std::atomic<std::uint64_t> offered;
    alignas(128) std::atomic<std::uint64_t> pulled;
  };

  [[nodiscard]] Flags& flags() const { return *reinterpret_cast<Flags*>(flag_memory_->data()); }

  std::unique_ptr<PulledMemory> flag_memory_;
  std::unique_ptr<PulledMemory> memory_;
  std::uint64_t taken_ = 0;
};

}  // namespace peerlane::bench
