#pragma once

#include <peerlane/status.hpp>

#include <memory>

#include "base/clock.hpp"
#include "base/spin.hpp"
#include "kernels/copy_kernels.hpp"

namespace peerlane::device {

/// The host's side of a send or a receive in the caller's CUDA graph. Thread-safe, and but for
/// `add_post` and `add_copy` it calls no driver.
///
/// A pair has a *stage* of its whole size. Each replay of the send waits until that is empty, and
/// fills it; each replay of the receive waits until it is full, and empties it. Their kernels open
/// each other's gates, so the host acts only when the pair is bound and when it ends.
class CapturedHalf {
 public:
  /// What a look has found.
  struct State {
    /// Null, or why the pair is over. That fails no replay until one is `parked_since` some time.
    Failure cause;
    bool was_bound = false;
    /// When it first saw the replay that now waits at a closed gate; `never` if none does.
    Time parked_since = never;
    bool is_posted = false;  ///< As `HalfWords::posted`.
    std::uint32_t replays = 0;
  };

  /// `words` keeps pinned memory, and `scratch` device memory, as `ReplayArguments` has it.
  CapturedHalf(Side side, std::shared_ptr<kernels::HalfWords> words, std::shared_ptr<void> scratch)
      : side_(side), words_(std::move(words)), scratch_(std::move(scratch)) {}

  /// Before any other call. The pointer keeps pinned memory, which the partner's GPU may write.
  void set_gate(std::shared_ptr<kernels::Gate> gate);
  [[nodiscard]] Address gate() const noexcept { return address_of(gate_.get()); }

  // These add its nodes to a stream that is being captured.
  /// Where a receive is posted.
  void add_post(backend::Stream& stream) const;
  /// Where a send is posted, or a receive waited for.
  void add_copy(backend::Stream& stream, const kernels::CopyKernels& kernels, kernels::Operand view,
                const kernels::GraphWords& graph) const;

  // These two may be called under any lock.
  /// Lets replays through. `hold` keeps what the two addresses name, and is dropped by `look` or
  /// `retire` once the GPU will never touch that again.
  void bind(Address stage, Address partners_gate, std::shared_ptr<const void> hold);
  /// The pair is over. A receive still gets the bytes that are in the stage.
  void end(const Failure& cause);

  State look(Time now);
  /// Once its graph `has_failed`: opens the gate for good.
  void release();
  /// Once its graph is gone.
  void retire();

 private:
  /// Closes the gate for good. False if the stage has bytes that are yet to be received.
  bool close_gate();

  const Side side_;
  const std::shared_ptr<kernels::HalfWords> words_;
  const std::shared_ptr<void> scratch_;
  std::shared_ptr<kernels::Gate> gate_;

  SpinMutex mutex_;
  std::shared_ptr<const void> hold_;
  State state_;
  bool is_cut_off_ = false;  ///< No replay that has yet to arrive will touch the stage.
};

}  // namespace peerlane::device
