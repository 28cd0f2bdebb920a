#pragma once

#include <map>
#include <memory>
#include <set>

#include "transfer/transports/ipc/context.hpp"
#include "transfer/transports/ipc/state.hpp"

namespace peerlane::transfer {

/// Gives the peer what it asks for, to map this side's places. Guarded by its peer's lock, but
/// where it says otherwise.
class Exporter {
 public:
  /// Something to give, and the peer's name for it.
  struct Item {
    Frame::Ask kind;
    std::uint64_t id;
    bool may_linger;  ///< Whether its export may outlast its half for a while.
    std::function<std::shared_ptr<const backend::Segment>()> find;  ///< It may call the driver.
  };

  /// What an ask is made in the name of: a half, or an exposure.
  struct Source {
    device::DeviceServer& server;
    const Place& place;
    const memory::Registrations& segments;
    const Selection& view;
    const PeerTransfer* half = nullptr;
  };
  using Holds = std::vector<std::shared_ptr<const void>>;

  Exporter(Link& link, IpcContext& shared) : link_(link), shared_(shared) {}

  // What a half's place takes. Under no lock.
  static Item segment_of(memory::Registry& registry, const memory::Registration& range);
  Item relay_of(const PeerTransfer& half, bool on_host, bool shares_gpu);

  /// Whether the peer may ask for it, and the answer would take a call of the driver's.
  [[nodiscard]] bool lacks(Frame::Ask kind, std::uint64_t id) const;
  /// Under no lock: makes that call now, and leaves the result with the half. False if the driver
  /// refuses. Past a limit on open descriptors, it is left for the ask.
  bool open_ahead(PeerTransfer& half, const Item& item);

  /// Lets the peer keep the half's segments that it has, for as long as the half lasts.
  void hold_segments(PeerTransfer& half);

  /// The same for an exposure's, whether it has them yet or not, for as long as the result lasts.
  Holds hold_segments(const Exposure& exposure);

  /// `source` is empty if that is over.
  void take_ask(const Frame& frame, const std::optional<Source>& source, const Neighbour& asker);
  void take_closed(const Frame& frame);
  /// Null unless the peer has been given it.
  [[nodiscard]] std::shared_ptr<const backend::Mapping> relay(std::uint64_t id) const;
  void close();

 private:
  using Key = std::pair<Frame::Ask, std::uint64_t>;
  struct Opened {
    std::shared_ptr<const backend::Segment> relay;
    backend::Export memory;
  };

  /// Nothing tells when the application has freed its own VMM memory, and a mapping keeps that
  /// allocated. So the peer must give it up once it has been idle.
  struct Use {
    Time used_at;
  };

  std::shared_ptr<Opened> open(const Item& item);
  std::shared_ptr<Use> use_of(std::uint64_t segment);
  void release(std::uint64_t segment);
  void release_idle_later();
  void give(const Frame& ask, const Item& item, const memory::Registration& range,
            memory::Registry& registry);
  void send(const Frame& ask, Key key, const Opened& opened, const memory::Registration& range,
            memory::Registry& registry);
  /// False if it has refused instead.
  bool send_memory(const Frame& ask, const backend::Export& memory);
  /// For one that is about to be given. Releases those of the last few whose views are gone.
  void note_layout(const Source& source);
  void refuse(const Frame& ask, const Failure& cause);

  Link& link_;
  IpcContext& shared_;
  Session& session_ = link_.session;
  std::map<Key, std::weak_ptr<const Opened>> opened_;
  std::set<Key> given_;
  std::map<std::uint64_t, std::shared_ptr<Use>> uses_;  ///< The halves that need one share it.
  bool is_timing_ = false;
  std::size_t next_sweep_ = 64;
  std::vector<std::pair<std::uint64_t, std::weak_ptr<const Pattern>>> recent_layouts_;
  std::map<std::uint64_t, std::shared_ptr<const backend::Segment>> relays_;
  /// For each segment of a pool that it has given, what tells the peer to let go of it.
  std::map<std::uint64_t, std::shared_ptr<net::Done>> releases_;
  std::multimap<std::uint64_t, Loans::LoanPtr> lent_;
  std::shared_ptr<const OwnBoard> board_;
  unsigned jobs_ = 0;

  std::mutex making_;  ///< Held across the driver's calls, so never under the peer's lock.
  std::map<std::uint64_t, std::weak_ptr<const backend::Segment>> made_;  ///< Relays.
};

}  // namespace peerlane::transfer
