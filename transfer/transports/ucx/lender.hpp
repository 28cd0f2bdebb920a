#pragma once

#include <array>
#include <map>

#include "transfer/transports/chunk_pipeline.hpp"
#include "transfer/transports/ucx/path.hpp"
#include "transfer/transports/ucx/place.hpp"

namespace peerlane::transfer {

/// The sending side of `ucx`: tells the peer where each chunk lies, and keeps that memory as it is
/// until the peer has fetched it. Guarded by its peer's lock.
class UcxLender final : private ChunkPipeline::Wire {
 public:
  UcxLender(Link& link, UcxContext& shared, UcxPath& path, ChunkPipeline& chunks)
      : link_(link), shared_(shared), path_(path), chunks_(chunks) {}

  void start(PeerTransferPtr send);
  /// Lends the chunks that now have room.
  void flush();
  void take_fetched(const Frame& frame);

  /// Whether the peer may be reading the view of a send.
  [[nodiscard]] bool lends_views() const noexcept { return lent_views_ > 0; }
  /// Whether such a send was over at the last call already.
  bool is_overdue();
  /// Once the path is closed: lets the sends that are over settle.
  void recall();
  /// All that the peer may be reading.
  [[nodiscard]] std::shared_ptr<void> lent_memory() const;
  void close();

 private:
  /// A send that needs no pinned staging.
  struct InPlace {
    PeerTransferPtr send;
    const Selection view;  ///< Of its place.
    const bool is_view;
    const std::atomic<bool>& is_over = send->is_over;
  };
  struct Lane {
    ChunkQueue<InPlace> sends;
    unsigned room = 0;  ///< For chunks.
  };
  struct Loan {
    std::shared_ptr<void> memory;
    net::RdmaRegionPtr region;
    std::function<void()> on_return;
    const PeerTransfer* of_view = nullptr;  ///< Which `memory` keeps alive.
    bool was_over = false;
  };

  void send(const Chunk& chunk, std::function<void()> written) override;
  void lend(const Frame& chunk, bool is_small, const Selection& bytes, Loan loan);
  void end(std::map<std::uint64_t, Loan>::iterator loan);

  Link& link_;
  UcxContext& shared_;
  UcxPath& path_;
  ChunkPipeline& chunks_;
  /// Of small transfers, and of large ones.
  std::array<Lane, 2> lanes_{{{.sends = {}, .room = 128}, {.sends = {}, .room = 16}}};
  std::map<std::uint64_t, Loan> loans_;  ///< By number.
  std::uint64_t last_number_ = 0;
  std::size_t lent_views_ = 0;
};

}  // namespace peerlane::transfer
