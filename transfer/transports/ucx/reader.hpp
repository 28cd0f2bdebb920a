#pragma once

#include <list>

#include "transfer/transports/chunk_pipeline.hpp"
#include "transfer/transports/ucx/path.hpp"
#include "transfer/transports/ucx/place.hpp"

namespace peerlane::transfer {

/// The receiving side of `ucx`: reads each chunk that the peer lends, into its place or into
/// staging memory. A read changes nothing at its source, so one that was stopped is made again.
/// Guarded by its peer's lock.
class UcxReader {
 public:
  UcxReader(Link& link, UcxContext& shared, UcxPath& path, ChunkPipeline& chunks)
      : link_(link), shared_(shared), path_(path), chunks_(chunks) {}

  void take_chunk(const Frame& frame, std::string_view body);
  /// Makes the reads that wait, or has the path opened for them.
  void flush();
  /// Counts no failure so far against its chunk.
  void forgive();
  /// Fails the receives that have reads to make.
  void give_up(const Failure& cause);

  [[nodiscard]] bool is_reading() const noexcept { return !issued_.empty(); }
  /// Takes reads that have stalled for failed.
  void check_progress();
  /// Whether a receive whose view the adapter may be writing to was over at the last call already.
  bool is_overdue();
  void close();

 private:
  /// A chunk at its sender.
  struct Source {
    std::uint64_t number = 0;
    std::vector<Extent> runs{};
    std::string key{};
  };
  struct Fetch {
    std::uint64_t number = 0;
    PeerTransferPtr receive;
    net::Fabric::Read read;
    std::shared_ptr<void> memory;  ///< Null if it is the view.
    /// Follows once it has been read, or its receive is over.
    std::function<void()> then;
    std::uint64_t generation = 0;
    bool has_failed = false;
    bool was_over = false;
  };
  using Fetches = std::list<Fetch>;

  static net::Fabric::Read plan(const Source& source, const Selection& to, net::RdmaRegionPtr into);
  Source decode(const Frame& frame, std::string_view body);
  void fetch_in_place(const PeerTransferPtr& receive, const RdmaPlace& place, const Frame& frame,
                      const Source& source);
  void fetch_staged(const PeerTransferPtr& receive, const Chunk& chunk, const Source& source);
  void issue(Fetches::iterator fetch);
  void take_outcome(Fetches::iterator fetch, const Failure& failure);
  /// Whether the generation of the path on which it was issued is still open.
  [[nodiscard]] bool is_current(const Fetch& fetch) const noexcept {
    return path_.is_open() && fetch.generation == path_.generation();
  }
  void break_path(const Failure& cause);
  void finish(Fetches& list, Fetches::iterator fetch);
  /// For a receive whose chunks are all in its place.
  void complete(const PeerTransferPtr& receive, bool is_view);

  Link& link_;
  UcxContext& shared_;
  UcxPath& path_;
  ChunkPipeline& chunks_;
  Fetches waiting_;
  Fetches issued_;
  std::uint64_t last_number_ = 0;
  Time last_progress_;
  /// The receive of the last chunk, and its place, which takes a walk over its view to find.
  std::weak_ptr<PeerTransfer> placed_;
  std::optional<RdmaPlace> place_;
};

}  // namespace peerlane::transfer
