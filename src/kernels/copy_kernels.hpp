#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "backend/backend.hpp"
#include "kernels/replay_words.hpp"
#include "kernels/step_order.hpp"

namespace peerlane::kernels {

/// A word of pinned memory, and the value that says "done" there.
struct Signal {
  Address flag = 0;
  std::uint64_t value = 0;
};

/// The copy kernels, loaded into one GPU's context. Nothing that they are given is empty.
class CopyKernels {
 public:
  static constexpr std::size_t max_copies = 128;

  static backend::Unit unit();

  /// `image` is of `unit()`. A kernel takes at most `max_blocks`, and so as many multiprocessors.
  CopyKernels(backend::Context& context, const backend::Image& image, std::uint64_t max_blocks);

  /// The host learns of the end 2 µs sooner from `signal` than from an event.
  void copy_and_signal(backend::Stream& stream, Copy copy, Signal signal) const;
  /// In no order. Their list travels in the kernel's parameters.
  void copy_each(backend::Stream& stream, std::span<const Copy> copies) const;
  void gather(backend::Stream& stream, Operand to, Operand from) const;
  /// `pattern` is the first 8 bytes of the endless sequence that is laid over `to`.
  void fill(backend::Stream& stream, Operand to, std::uint64_t pattern) const;
  /// `blocks` is at most `max_step_blocks`.
  void step(backend::Stream& stream, const StepArguments& arguments, std::uint32_t blocks) const;
  void short_step(backend::Stream& stream, const StepOrder::Short& copy) const;
  /// One replay of a captured half, which may be empty.
  void replay(backend::Stream& stream, ReplayArguments arguments) const;

  /// As many as can run at once.
  [[nodiscard]] std::uint32_t max_step_blocks() const noexcept { return max_step_blocks_; }
  [[nodiscard]] bool is_throttled() const noexcept { return rationed_; }

 private:
  struct GatherArguments {
    Side to;
    Side from;
    std::uint64_t bytes;
  };

  void gather(backend::Stream& stream, const GatherArguments& arguments, unsigned word) const;
  [[nodiscard]] std::uint32_t threads() const noexcept { return rationed_ ? 1024 : 256; }

  std::shared_ptr<backend::Module> module_;
  bool rationed_;
  std::uint64_t max_blocks_;
  std::uint32_t max_step_blocks_;
};

}  // namespace peerlane::kernels
