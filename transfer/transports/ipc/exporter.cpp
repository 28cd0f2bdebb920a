#include "transfer/transports/ipc/exporter.hpp"

#include "transfer/peer/layout.hpp"
#include "transfer/peer/peer_context.hpp"
#include "transfer/transports/ipc/relays.hpp"

namespace peerlane::transfer {
namespace {

using Ask = Frame::Ask;

constexpr std::uint64_t min_segment = backend::Segment::min_bytes;
constexpr std::uint64_t largest_relay = std::uint64_t{256} << 20;
/// A quarter of what most systems allow a process.
constexpr std::uint64_t max_open_files = 256;

/// A `Use` ends once it has been idle for two or three of these.
constexpr std::chrono::milliseconds tick{500};

Failure gone() { return make_failure(Errc::not_found, "what it was asked for is over"); }

bool is_transient(const memory::Registration& range) {
  return range.application && range.sharing == backend::Sharing::descriptors;
}

}  // namespace

Exporter::Item Exporter::segment_of(memory::Registry& registry, const memory::Registration& range) {
  return {Ask::segment, range.id, is_transient(range),
          [&registry, range] { return registry.segment_of(range); }};
}

Exporter::Item Exporter::relay_of(const PeerTransfer& half, bool on_host, bool shares_gpu) {
  const std::uint64_t id = Relays::id_of(half.device_index, half.side == Side::receive, on_host);
  const std::uint64_t usual = std::clamp(
      link_.context.limits.staging_bytes / min_segment * min_segment, min_segment, largest_relay);
  // Processes on one GPU get time slices, and a switch costs far more than the copies in it.
  const std::uint64_t wanted = shares_gpu ? std::min(8 * usual, largest_relay) : usual;
  return {Ask::relay, id, true,
          [this, &context = half.server->context(), id, usual, wanted, on_host] {
            const std::lock_guard lock(making_);
            std::shared_ptr<const backend::Segment> segment = made_[id].lock();
            if (segment) return segment;
            if (on_host) {
              made_[id] = segment = shared_.make_host_relay(context, usual);
              return segment;
            }
            if (wanted > usual) attempt([&] { segment = context.make_segment(wanted); });
            if (!segment) segment = context.make_segment(usual);
            if (segment) made_[id] = segment = shared_.with_late_end(std::move(segment));
            return segment;
          }};
}

bool Exporter::lacks(Ask kind, std::uint64_t id) const { return !given_.contains({kind, id}); }

std::shared_ptr<Exporter::Opened> Exporter::open(const Item& item) {
  std::shared_ptr<const backend::Segment> segment = item.find();
  if (!segment) raise(Errc::unavailable, "the device has no such memory to export");
  backend::Export memory = segment->open();
  shared_.open_files += memory.files.size();
  return {new Opened{item.kind == Ask::relay ? std::move(segment) : nullptr, std::move(memory)},
          [&count = shared_.open_files](Opened* closed) {
            count -= closed->memory.files.size();
            delete closed;
          }};
}

bool Exporter::open_ahead(PeerTransfer& half, const Item& item) {
  const Key key{item.kind, item.id};
  std::shared_ptr<const Opened> opened;
  link_.locked(false, [&] {
    if (const auto found = opened_.find(key); found != opened_.end()) opened = found->second.lock();
  });
  if (!opened) {
    if (shared_.open_files >= max_open_files) return true;
    if (attempt([&] { opened = open(item); })) return false;
    // The peer never asks for it if it turns out to be the early side, and it may do so each time.
    if (item.may_linger && shared_.open_files <= max_open_files / 2)
      link_.context.network->after(tick, [opened] {});
    link_.locked(false, [&] {
      opened_[key] = opened;
      if (opened_.size() < next_sweep_) return;
      std::erase_if(opened_, [](const auto& entry) { return entry.second.expired(); });
      next_sweep_ = 64 + 2 * opened_.size();
    });
  }
  IpcState::of(half).opened.push_back(std::move(opened));
  return true;
}

void Exporter::hold_segments(PeerTransfer& half) {
  auto& held = IpcState::of(half).uses;
  held.clear();
  for (const memory::Registration& range : half.segments) {
    const auto use = uses_.find(range.id);
    if (use == uses_.end()) continue;
    use->second->used_at = coarse_now();
    held.push_back(use->second);
  }
}

Exporter::Holds Exporter::hold_segments(const Exposure& exposure) {
  Holds held;
  for (const memory::Registration& range : exposure.segments) {
    if (is_transient(range)) held.push_back(use_of(range.id));
  }
  return held;
}

std::shared_ptr<Exporter::Use> Exporter::use_of(std::uint64_t segment) {
  std::shared_ptr<Use>& use = uses_[segment];
  if (!use) use = std::make_shared<Use>();
  use->used_at = coarse_now();
  release_idle_later();
  return use;
}

void Exporter::release(std::uint64_t segment) {
  session_.send_frame({.type = Frame::Type::release,
                       .kind = static_cast<std::uint8_t>(Ask::segment),
                       .first = segment});
  given_.erase({Ask::segment, segment});
}

void Exporter::release_idle_later() {
  if (uses_.empty() || std::exchange(is_timing_, true)) return;
  const net::Done look = link_.guarded([this](const Failure&) {
    std::erase_if(uses_, [&, now = coarse_now()](const auto& entry) {
      const auto& [segment, use] = entry;
      if (use.use_count() > 1) use->used_at = now;
      if (now - use->used_at < 2 * tick) return false;
      release(segment);
      return true;
    });
    is_timing_ = false;
    release_idle_later();
  });
  link_.context.network->after(tick, [look] { look({}); });
}

// A peer can map only memory that a transfer or an exposure has a part of.
void Exporter::take_ask(const Frame& frame, const std::optional<Source>& source,
                        const Neighbour& asker) {
  require_frame(jobs_ < Frame::max_asks, "more than {} asks at once", Frame::max_asks);
  if (!source) return refuse(frame, gone());
  const auto& [server, place, segments, view, half] = *source;
  board_ = asker.own_board;
  memory::Registry& registry = *server.registry;
  switch (static_cast<Ask>(frame.kind)) {
    case Ask::device:
      if (const auto* probes = shared_.probes_of(server.context());
          probes != nullptr && probes->segment)
        return void(send_memory(frame, probes->opened));
      break;
    case Ask::segment: {
      const auto range = std::ranges::find(segments, frame.first, &memory::Registration::id);
      require_frame(range != segments.end(), "an ask for a segment of no half");
      if (range->owner && !board_) break;  // It was posted for another connection.
      return give(frame, segment_of(registry, *range), *range, registry);
    }
    case Ask::relay:
      require_frame(half != nullptr, "an ask for the relay of an exposure");
      return give(frame,
                  relay_of(*half, (frame.first & Relays::host_bit) != 0,
                           asker.shares_gpu(server.context())),
                  {}, registry);
    case Ask::layout:
      require_frame(place.kind == Place::Kind::layout, "an ask for no layout");
      if (const auto encoded = encode_layout(*view.pattern, {segments.data(), segments.size()},
                                             Frame::longest_layout)) {
        note_layout(*source);
        return session_.send_frame({.type = Frame::Type::give, .serial = frame.second}, *encoded);
      }
  }
  refuse(frame, make_failure(Errc::resource_limit, "it cannot be given"));
}

// Most views serve once. If the peer kept those, each new one would take it fresh pages.
void Exporter::note_layout(const Source& source) {
  constexpr std::size_t max_recent = 64;
  std::erase_if(recent_layouts_, [&](const auto& each) {
    if (!each.second.expired()) return false;
    session_.send_frame({.type = Frame::Type::release,
                         .kind = static_cast<std::uint8_t>(Ask::layout),
                         .first = each.first});
    return true;
  });
  if (recent_layouts_.size() == max_recent) recent_layouts_.erase(recent_layouts_.begin());
  recent_layouts_.emplace_back(source.place.id, source.view.pattern);
}

void Exporter::refuse(const Frame& ask, const Failure& cause) {
  session_.send_failure({.type = Frame::Type::give, .serial = ask.second}, cause);
}

void Exporter::give(const Frame& ask, const Item& item, const memory::Registration& range,
                    memory::Registry& registry) {
  const Key key{item.kind, item.id};
  const auto found = opened_.find(key);
  if (const auto opened = found != opened_.end() ? found->second.lock() : nullptr)
    return send(ask, key, *opened, range, registry);
  ++jobs_;
  const auto opened = std::make_shared<std::shared_ptr<Opened>>();
  net::Done then =
      link_.guarded([this, ask, key, opened, range, &registry](const Failure& failure) {
        --jobs_;
        failure ? refuse(ask, failure) : send(ask, key, **opened, range, registry);
      });
  shared_.mapper().post([this, item, opened, then = std::move(then)] {
    then(attempt([&] { *opened = open(item); }));
  });
}

void Exporter::send(const Frame& ask, Key key, const Opened& opened,
                    const memory::Registration& range, memory::Registry& registry) {
  if (range.id != 0 && !range.application) {
    const auto on_free = std::make_shared<net::Done>(link_.guarded([this, key](const Failure&) {
      release(key.second);
      releases_.erase(key.second);
    }));
    // The segment may outlive the connection by far, and must not keep it.
    const auto revoke = [weak = std::weak_ptr(on_free)] {
      if (const auto tell = weak.lock()) (*tell)({});
    };
    if (!registry.add_handle(range, session_.peer(), revoke)) return refuse(ask, gone());
    releases_[range.id] = on_free;
  }
  if (!send_memory(ask, opened.memory)) return;
  if (range.owner) lent_.emplace(range.id, shared_.loans.lend(range));
  if (opened.relay) relays_.try_emplace(key.second, opened.relay);
  given_.insert(key);
  if (is_transient(range)) use_of(range.id);
}

bool Exporter::send_memory(const Frame& ask, const backend::Export& memory) {
  if (!memory.files.empty() && !link_.channel()->socket().send(ask.second, memory.files)) {
    refuse(ask, make_failure(Errc::resource_limit,
                             "a descriptor could not be passed; check `ulimit -n`"));
    return false;
  }
  const bool has_parts = memory.files.size() > 1;
  session_.send_frame(
      {.type = Frame::Type::give,
       .kind = memory.files.empty() ? std::uint8_t{2} : std::uint8_t{1},
       .serial = ask.second,
       .first = memory.offset,
       .second = memory.bytes},
      has_parts ? std::string_view(reinterpret_cast<const char*>(memory.part_bytes.data()),
                                   8 * memory.part_bytes.size())
                : memory.ipc_handle);
  return true;
}

void Exporter::take_closed(const Frame& frame) {
  auto loan = lent_.extract(frame.first);
  require_frame(!loan.empty(), "the end of a handle that it was never given");
  shared_.loans.end(std::move(loan.mapped()));
  if (!lent_.contains(frame.first)) given_.erase({Ask::segment, frame.first});
}

std::shared_ptr<const backend::Mapping> Exporter::relay(std::uint64_t id) const {
  const auto found = relays_.find(id);
  return found != relays_.end() ? found->second : nullptr;
}

void Exporter::close() {
  relays_.clear();
  releases_.clear();
  std::vector<Loans::LoanPtr> loans;
  for (auto& [id, loan] : std::exchange(lent_, {})) loans.push_back(std::move(loan));
  if (!loans.empty()) shared_.loans.orphan(std::move(loans), board_, *link_.context.network);
}

}  // namespace peerlane::transfer
