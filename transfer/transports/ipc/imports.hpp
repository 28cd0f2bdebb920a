#pragma once

#include <atomic>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <tuple>

#include "transfer/peer/layout.hpp"
#include "transfer/peer/transport.hpp"
#include "transfer/transports/ipc/context.hpp"
#include "transfer/transports/ipc/state.hpp"

namespace peerlane::transfer {

/// Something of the peer's that a context of this side's has asked for.
struct Import {
  /// What it is, the peer's number for it, and who wants it.
  using Key = std::tuple<Frame::Ask, std::uint64_t, const backend::Context*>;

  explicit Import(Key name) : key(std::move(name)) {}

  const Key key;
  bool is_awaited = true;
  std::vector<PeerTransferPtr> waiting;
  PeerTransferPtr asker;
  std::optional<RouteReason> obstacle;
  Time retry_at = never;  ///< With an obstacle: when it is worth asking again.
  std::optional<std::list<Key>::iterator> recency;

  bool is_across = false;       ///< Of a device: it is another GPU.
  std::shared_ptr<void> count;  ///< Of a segment, until it has been unmapped.
  std::shared_ptr<const backend::Mapping> mapping;
  backend::Sharing sharing = backend::Sharing::descriptors;
  std::optional<Layout> layout;
  Selection view;  ///< Of the layout, within `view_segments`.
  std::vector<Extent> view_segments;
};

/// Asks the peer for its devices, segments, layouts and relays, maps them, and keeps those that
/// were used last. Guarded by its peer's lock.
class Imports {
 public:
  /// `resume` is called for a half once all that it has needed has come, or been refused.
  Imports(Link& link, IpcContext& shared, std::shared_ptr<const Neighbour> owner,
          std::function<void(const PeerTransferPtr&)> resume);

  /// Counts in the half's `IpcState::awaited` until it is there. Null for a segment past the limit.
  ImportPtr need(const PeerTransferPtr& half, Frame::Ask kind, std::uint64_t id);
  /// Whether `need` would find it there, and usable.
  [[nodiscard]] bool has(const PeerTransfer& half, Frame::Ask kind, std::uint64_t id) const;
  /// Whether the mapper has work of this connection's.
  [[nodiscard]] bool is_mapping() const noexcept { return mapping_ > 0; }
  /// This end's. A GPU reaches it once the device of a push is there.
  [[nodiscard]] Board& board() const noexcept { return owner_->own_board->mapped.words(); }

  void take_reply(const Frame& frame, std::string_view body);
  void take_release(const Frame& frame);
  /// Drops the idle mappings of IPC handles.
  void trim();
  void close();

 private:
  using Cache = std::map<Import::Key, ImportPtr>;

  /// False if the peer must be asked.
  bool find_device(const ImportPtr& import, const PeerTransfer& half);
  void ask_more();
  backend::Export read_export(const Frame& reply, std::string_view body);
  void map_later(const ImportPtr& import, const Frame& reply, std::string_view body);
  void map_host_later(const ImportPtr& import, std::shared_ptr<backend::Export> memory, bool pins);
  /// Settles the import with what `job` returns on the mapper's thread.
  void run_later(const ImportPtr& import, std::function<std::optional<RouteReason>()> job);
  /// Tells the peer, once the result has ended, that it need no longer keep the segment.
  std::shared_ptr<void> receipt_for(const Import& import);
  void settle(const ImportPtr& import, std::optional<RouteReason> obstacle);
  std::list<Import::Key>* recency_of(Frame::Ask kind) noexcept;
  Cache::iterator drop(Cache::iterator entry);

  Link& link_;
  IpcContext& shared_;
  const std::shared_ptr<const Neighbour> owner_;
  std::list<std::shared_ptr<net::Done>> reports_;  ///< Of the receipts.
  Session& session_ = link_.session;
  const std::function<void(const PeerTransferPtr&)> resume_;

  Cache cache_;
  std::list<Import::Key> segments_;  ///< The longest unused first, as with the layouts.
  std::list<Import::Key> layouts_;
  std::uint64_t layout_bytes_ = 0;
  /// Has an owner for each segment that is mapped or on its way, cached or not, and this one.
  const std::shared_ptr<int> mapped_ = std::make_shared<int>();

  std::deque<ImportPtr> unasked_;
  std::map<std::uint64_t, ImportPtr> asked_;  ///< By ticket.
  std::uint64_t last_ticket_ = 0;
  unsigned mapping_ = 0;  ///< Replies that the mapper has.
};

}  // namespace peerlane::transfer
