// The caller's streams, as Python names them.
#pragma once

#include "python/native/dlpack.hpp"
#include "python/native/handles.hpp"

namespace peerlane::python {

struct HeldStream {
  Stream stream{};
  /// What keeps the handle valid, if anything must.
  nb::object keeper{};
};

/// From None, a handle, or a stream of PyTorch, CuPy or cuda.core. A default stream is that of the
/// place's own GPU, since frameworks do not keep that one's context current.
HeldStream stream_from(nb::handle given, const Place& place);

/// Tells which stream the framework that made an array is using now.
struct CurrentStream {
  const dlpack::Exchange* exchange = nullptr;
  std::int32_t device_id = 0;
  /// Without `exchange`: a function that returns it.
  nb::object function{};

  explicit operator bool() const { return exchange != nullptr || function.is_valid(); }
  [[nodiscard]] HeldStream on(const Place& place) const;
};

/// What an operation starts after, and what `wait()` orders after it.
class Ordering {
 public:
  Ordering() = default;
  /// `stream` is the call's argument.
  Ordering(nb::handle stream, const Place& place)
      : start_(stream_from(stream, place)), chosen_(static_cast<bool>(start_.stream)) {}

  /// Takes note of one of the operation's arrays. Throws if that leaves two streams to follow.
  void follow(const CurrentStream& current, const Place& place);

  [[nodiscard]] Stream start() const { return start_.stream; }
  [[nodiscard]] const CurrentStream& current() const { return current_; }

 private:
  HeldStream start_;
  bool chosen_ = false;
  CurrentStream current_;
};

}  // namespace peerlane::python
