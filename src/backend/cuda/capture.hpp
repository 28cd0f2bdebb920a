#pragma once

#include "backend/cuda/stream.hpp"

namespace peerlane::backend::cuda {

class CudaCapture final : public Capture {
 public:
  /// As for `CallersStream`. `events` are those of `own`.
  CudaCapture(peerlane::Stream given, CUcontext own, CUdevice gpu, EventPool& events);

  /// If not, the stream is an ordinary one, and nothing else may be called.
  [[nodiscard]] bool is_active() const noexcept { return graph_ != nullptr; }

  [[nodiscard]] std::uint64_t id() const noexcept override { return id_; }
  [[nodiscard]] bool is_of(const Context& context) const noexcept override;
  Stream& stream() noexcept override { return stream_; }
  void at_end(std::function<void()> on_end) override;

 private:
  const CallersStream callers_;
  CudaStream stream_;
  cuuint64_t id_ = 0;
  CUgraph graph_ = nullptr;
};

}  // namespace peerlane::backend::cuda
