#pragma once

#include <atomic>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <tuple>

#include "transfer/peer/transport.hpp"
#include "transfer/transports/ipc/layout.hpp"
#include "transfer/transports/ipc/threads.hpp"

namespace peerlane::transfer {

/// Something of the sender's that a context of the receiver's has asked for.
struct Import {
  /// What it is, the sender's number for it, and who wants it.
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
  std::unique_ptr<backend::Mapping> mapping;
  std::optional<Layout> layout;
  Selection view;  ///< Of the layout, within `view_segments`.
  std::vector<Extent> view_segments;
};

using ImportPtr = std::shared_ptr<Import>;

/// A receive's way to its source. It keeps what it has needed so far.
struct Pull final : TransportState {
  /// Of a receive that `ipc` has taken, and that is not over.
  static Pull& of(const PeerTransfer& receive) {
    return static_cast<Pull&>(*receive.transport_state);
  }

  ImportPtr device;
  ImportPtr layout;
  boost::container::small_vector<ImportPtr, 1> segments;
  ImportPtr relay;
  std::optional<RouteReason> relayed;
  std::size_t awaited = 0;  ///< Of the above, those that have not come.
};

/// Asks the sender for its devices, segments, layouts and relays, maps them, and keeps those that
/// were used last. Guarded by its peer's lock.
class Imports {
 public:
  /// `resume` is called for a receive once all that it has needed has come, or been refused.
  Imports(Link& link, IpcThreads& threads, std::function<void(const PeerTransferPtr&)> resume)
      : link_(link), threads_(threads), resume_(std::move(resume)) {}

  /// Counts in the receive's `Pull::awaited` until it is there. Null for a segment past the limit.
  ImportPtr need(const PeerTransferPtr& receive, Frame::Ask kind, std::uint64_t id);

  void take_reply(const Frame& frame, std::string_view body);
  void take_release(const Frame& frame);
  void close();

 private:
  using Cache = std::map<Import::Key, ImportPtr>;

  void ask_more();
  void map_later(const ImportPtr& import, const Frame& reply, std::string_view gpu);
  void settle(const ImportPtr& import, std::optional<RouteReason> obstacle);
  std::list<Import::Key>* recency_of(Frame::Ask kind) noexcept;
  Cache::iterator drop(Cache::iterator entry);

  Link& link_;
  IpcThreads& threads_;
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
