#pragma once

namespace peerlane {

/// One of the caller's own streams, or none. Converts from `cudaStream_t` and `CUstream`.
///
/// Stream 0 is a real stream; only a default-constructed `Stream` is none. As everywhere in CUDA,
/// the default streams are those of the calling thread's current context; a thread without one
/// gets the device's.
class Stream {
 public:
  constexpr Stream() noexcept = default;
  constexpr Stream(void* handle) noexcept : handle_(handle), given_(true) {}

  [[nodiscard]] constexpr void* handle() const noexcept { return handle_; }
  constexpr explicit operator bool() const noexcept { return given_; }

 private:
  void* handle_ = nullptr;
  bool given_ = false;
};

/// Options of `write`, `read` and `fill`.
struct Options {
  /// The operation starts after what this stream holds at the call.
  Stream stream{};
};

}  // namespace peerlane
