#pragma once

#include <atomic>
#include <memory>

#include "base/worker.hpp"

namespace peerlane::transfer {

/// The threads of the `ipc` route.
struct IpcThreads {
  /// The same object, but its end comes on a thread that may wait for running kernels.
  template <class T>
  std::shared_ptr<T> with_late_end(std::shared_ptr<T> object) {
    T* const plain = object.get();
    return {plain, [this, object = std::move(object)](T*) mutable {
              unmapper.post([ended = std::move(object)] {});
            }};
  }

  /// Of all peers' segments, those that are mapped or on their way.
  std::atomic<std::uint64_t> mappings{0};
  Worker unmapper{"pl-ipc-unmap"};
  /// Exports, maps and probes, which are too slow for a peer's lock or for a server.
  Worker mapper{"pl-ipc-map"};
};

}  // namespace peerlane::transfer
