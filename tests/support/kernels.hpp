// Kernels that many tests use, and a way to keep a device busy for as long as a test wants.
#pragma once

#include <peerlane/peerlane.hpp>

#include <string>

namespace test {

/// The source of:
///   add(unsigned* x, unsigned value, size_t count)       x[i] += value
///   assign(unsigned* to, const unsigned* from, size_t count)
///   number(unsigned* x, unsigned seed, size_t count)     x[i] = seed + i
///   verify(const unsigned* x, unsigned seed, size_t count, unsigned* wrong)
///   stall(volatile unsigned* flags, unsigned* x, unsigned value, size_t count)   see `Latch`
/// Each works with any shape.
extern const std::string kernel_text;

inline peerlane::Kernel compile(const peerlane::Device& device, const std::string& entry) {
  return device.compile({.source = kernel_text, .entry = entry});
}

/// Flags in memory that both the test and a device can see. A `stall` kernel says there that it has
/// begun, spins until the latch opens, and then adds its value to `x`.
class Latch {
 public:
  /// Compiles, which on a GPU waits for running kernels: make all latches before using one.
  explicit Latch(const peerlane::Device& device);
  Latch(const Latch&) = delete;
  Latch& operator=(const Latch&) = delete;
  /// Opens, and waits for the kernel.
  ~Latch();

  /// Launches `stall` over all of `x`, and returns once it runs.
  peerlane::Future<void> stall(const peerlane::Buffer& x, unsigned value = 0);
  void open();

  /// For a `stall` that the test launches itself, and outlasts.
  [[nodiscard]] unsigned* flags() const;

 private:
  peerlane::Device device_;
  peerlane::Kernel kernel_;
  peerlane::Buffer flags_;
  peerlane::Future<void> stalled_;
};

}  // namespace test
