// The caller's streams, as Python names them.
#pragma once

#include "python/native/handles.hpp"

namespace peerlane::python {

struct HeldStream {
  Stream stream{};
  /// What keeps the handle valid, if anything must.
  nb::object keeper{};
};

/// The stream of a GPU that has this handle. A default stream is that of the operation's own GPU.
Stream gpu_stream(std::uintptr_t handle);

/// From None, a handle, or a stream of PyTorch, CuPy or cuda.core. A default stream is that of the
/// place's own GPU, since frameworks do not keep that one's context current.
HeldStream stream_from(nb::handle given, const Place& place);

HeldStream stream_now(const CurrentStream& current, const Place& place);

/// What an operation starts after, and what `wait()` orders after it.
class Ordering {
 public:
  Ordering() = default;
  /// `stream` is the call's argument.
  Ordering(nb::handle stream, const Place& place);

  /// Takes note of one of the operation's arrays. Throws if that leaves two streams to follow.
  void follow(const Traits& traits, const Place& place) {
    for (const CurrentStream& current : traits.streams) follow(current, place);
  }

  void follow(const CurrentStream& current, const Place& place);

  /// Of a call that is being recorded, it may stand for the stream that is current at each run.
  [[nodiscard]] Stream start() const { return placeholder_ ? placeholder_ : start_.stream; }
  /// For work that runs at once, even while calls are being recorded.
  [[nodiscard]] Stream start_now() const { return start_.stream; }
  [[nodiscard]] const CurrentStream& current() const { return current_; }

 private:
  HeldStream start_;
  Stream placeholder_;
  bool chosen_ = false;
  CurrentStream current_;
};

}  // namespace peerlane::python
