#include "backend/cuda/stuck.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

namespace peerlane::backend::cuda {
namespace {

struct StuckStreams {
  /// Forgets those that have ended.
  void poll() {
    std::erase_if(streams, [](const auto& entry) {
      bool has_ended = false;
      in_scope_if_possible(entry.first, [&] {
        const CUresult result = driver().cuStreamQuery(entry.second);
        has_ended = result == CUDA_SUCCESS || is_sticky(result);
        if (has_ended) driver().cuStreamDestroy(entry.second);
      });
      return has_ended;
    });
  }

  bool defer(CUcontext context, const std::function<void()>& clean_up) {
    poll();
    if (!streams.empty()) deferred.emplace_back(context, clean_up);
    return !streams.empty();
  }

  std::mutex mutex;
  std::vector<std::pair<CUcontext, CUstream>> streams;
  std::vector<std::pair<CUcontext, std::function<void()>>> deferred;
};

/// Never destroyed, since a runtime may end after any static object.
StuckStreams& stuck_streams() {
  static auto* const instance = new StuckStreams;
  return *instance;
}

/// Whether either list has an entry.
constinit std::atomic<bool> has_entries{false};

}  // namespace

void mark_stuck(CUcontext context, CUstream stream) {
  StuckStreams& stuck = stuck_streams();
  const std::lock_guard lock(stuck.mutex);
  stuck.streams.emplace_back(context, stream);
  has_entries = true;
}

bool has_stuck_stream(CUcontext context) noexcept {
  if (!has_entries) return false;
  StuckStreams& stuck = stuck_streams();
  const std::lock_guard lock(stuck.mutex);
  stuck.poll();
  return std::ranges::any_of(stuck.streams,
                             [&](const auto& entry) { return entry.first == context; });
}

bool defer_if_stuck(CUcontext context, const std::function<void()>& clean_up) noexcept {
  if (!has_entries) return false;
  StuckStreams& stuck = stuck_streams();
  const std::lock_guard lock(stuck.mutex);
  return stuck.defer(context, clean_up);
}

void run_or_defer(CUcontext context, const std::function<void()>& clean_up) noexcept {
  if (has_entries) {
    StuckStreams& stuck = stuck_streams();
    // Held throughout, so that no context ends before what was put off in it.
    const std::lock_guard lock(stuck.mutex);
    if (stuck.defer(context, clean_up)) return;
    for (const auto& [owner, earlier] : std::exchange(stuck.deferred, {}))
      in_scope_if_possible(owner, earlier);
    has_entries = false;
  }
  in_scope_if_possible(context, clean_up);
}

}  // namespace peerlane::backend::cuda
