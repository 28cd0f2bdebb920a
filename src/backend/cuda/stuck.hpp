// Streams whose work may never end, as a copy over a broken link does not. Nothing can take such
// work back, and a free, an unload or the end of a context would wait for it for ever. So those are
// put off until it has ended: in every context of the process, since peer access ties them
// together. All here is thread-safe, and costs one load while no stream is stuck.
#pragma once

#include <functional>

#include "backend/cuda/driver.hpp"

namespace peerlane::backend::cuda {

/// Takes the stream over. It is stuck until all that it holds has ended.
void mark_stuck(CUcontext context, CUstream stream);

[[nodiscard]] bool has_stuck_stream(CUcontext context) noexcept;

/// If a stream is stuck, keeps `clean_up` for later and returns true. Waits for no kernel.
bool defer_if_stuck(CUcontext context, const std::function<void()>& clean_up) noexcept;

/// For a `clean_up` that may wait for running kernels: unless a stream is stuck, runs what was put
/// off, and then it, with `context` current.
void run_or_defer(CUcontext context, const std::function<void()>& clean_up) noexcept;

}  // namespace peerlane::backend::cuda
