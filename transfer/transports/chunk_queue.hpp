#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <memory>

namespace peerlane::transfer {

/// Cuts transfers into chunks, for every route that has staging memory. Each transfer gets a chunk,
/// and then the next does, so a large one does not hold up a small one. An empty transfer has one
/// empty chunk. A `Transfer` has a `view`, and `is_over` once it wants no more chunks.
template <class Transfer>
class ChunkQueue {
 public:
  using TransferPtr = std::shared_ptr<Transfer>;

  void add(TransferPtr transfer) { waiting_.emplace_back(std::move(transfer), 0); }
  [[nodiscard]] std::size_t size() const noexcept { return waiting_.size(); }
  void clear() noexcept { waiting_.clear(); }

  /// Calls `start(transfer, offset, bytes)` for one chunk of `chunk_bytes(*transfer)` after
  /// another, while `has_room(*transfer, offset, bytes)`.
  template <class ChunkBytes, class HasRoom, class Start>
  void pump(ChunkBytes chunk_bytes, HasRoom has_room, Start start) {
    while (!waiting_.empty()) {
      const auto [transfer, offset] = waiting_.front();
      const std::uint64_t bytes = std::min(chunk_bytes(*transfer), transfer->view.size() - offset);
      if (!transfer->is_over && !has_room(*transfer, offset, bytes)) return;
      waiting_.pop_front();
      if (transfer->is_over) continue;
      if (offset + bytes < transfer->view.size()) waiting_.emplace_back(transfer, offset + bytes);
      start(transfer, offset, bytes);
    }
  }

 private:
  std::deque<std::pair<TransferPtr, std::uint64_t>> waiting_;  ///< With the next offset of each.
};

}  // namespace peerlane::transfer
