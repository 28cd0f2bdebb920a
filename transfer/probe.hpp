// Drivers have been seen to grant peer access, and then drop what crosses by it. A copy can pass
// where a kernel does not, because the driver may take it through the host; so probes use both.
// All here blocks, and throws if it cannot tell.
#pragma once

#include <chrono>
#include <memory>

#include "device/copier.hpp"
#include "memory/block.hpp"

namespace peerlane::transfer {

/// Writes a pattern, and knows it again. Its end may wait for running kernels.
class Probe {
 public:
  static constexpr std::uint64_t bytes = 256 << 10;
  /// Of `carry`, which takes microseconds.
  static constexpr std::chrono::seconds timeout{10};

  /// The pattern's, of 8 bytes.
  static constexpr std::uint64_t word(std::size_t index) noexcept {
    return (index + 1) * 0x9e3779b97f4a7c15U;
  }

  /// Throws `unavailable` while an earlier one is stuck in that context.
  explicit Probe(backend::Context& context);

  // These take memory that the context reaches, or else host memory.
  void write(Address to, bool on_device = true);
  /// What is to get a probe may hold the bytes of an earlier one.
  void clear(Address at, bool on_device = true);
  bool finds(Address at, bool on_device = true);

  [[nodiscard]] Address scratch() const noexcept { return scratch_.extent().begin; }
  /// Copies the pattern, half of it by a kernel if there are any. `target` owns `to`. At the
  /// timeout it abandons the stream and throws `device_lost`; only the destructor may follow.
  void carry(Address to, Address from, const backend::Context& target,
             const kernels::CopyKernels* kernels);

  /// Whether the pattern, which another GPU holds at `mapped`, can be read from there.
  bool reads(Address mapped, const kernels::CopyKernels* kernels);
  /// Whether what a kernel writes to so many bytes at `mapped` can be read back.
  static constexpr std::uint64_t written_bytes = 64;
  bool writes(Address mapped, const kernels::CopyKernels& kernels);

  // By the GPU's own clock: the least time that a few tries take to copy the pattern some times.
  using Duration = std::chrono::nanoseconds;
  Duration time_download() { return time(pinned_.extent().begin, scratch(), {nullptr, &context_}); }
  Duration time_upload() { return time(scratch(), pinned_.extent().begin, {&context_, nullptr}); }
  /// Between its scratch and another GPU's memory. It may throw as `carry` does.
  Duration time_carry(Address to, Address from, const backend::Context& target) {
    return time(to, from, {&target, &context_}, true);
  }

  // `reads` and `writes` without its stream: `make` makes a copy, and returns once that has ended.
  using Make = std::function<void(kernels::Copy)>;
  bool reads_by(Address mapped, const Make& make);
  bool writes_by(Address mapped, const Make& make);

 private:
  template <class Step>
  void complete(Step step, Time deadline = never);
  Duration time(Address to, Address from, backend::Ends ends, bool may_hang = false);

  backend::Context& context_;
  const memory::Block scratch_;
  const memory::Block pinned_;
  const std::unique_ptr<backend::Stream> stream_;
};

/// Room for a probe in the kind of VMM memory that a pool gets, which `exports` or not. Null if the
/// GPU has none.
std::shared_ptr<backend::Segment> allocate_like_pool(backend::Context& context, bool exports);

/// Whether two GPUs, by UUID, are known to hang from different PCIe host bridges. Some processors
/// pass peer access between those at a fraction of the bus's speed.
bool are_across_host_bridges(const std::string& one, const std::string& other);

/// Whether peer access is so much slower than staging that it is worth staging's longer delay and
/// its work on the host. It logs both speeds.
bool is_slower_than_staging(Probe::Duration direct, Probe::Duration staged, const std::string& way);

struct PeerAccess {
  enum class Speed { unmeasured, fast, slow };

  bool writes = false;
  bool reads = false;               ///< Tried only if it writes.
  Speed speed = Speed::unmeasured;  ///< Of writes across host bridges, beside staging.
};

/// Whether the bytes that `site` moves to and from `to` really arrive: with its plain memory, and
/// with that at `in_vmm` unless that is 0.
PeerAccess probe(const device::Site& site, backend::Context& to, Address in_vmm);

}  // namespace peerlane::transfer
