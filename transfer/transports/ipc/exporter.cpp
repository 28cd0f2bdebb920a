#include "transfer/transports/ipc/exporter.hpp"

#include "transfer/probe.hpp"
#include "transfer/transports/ipc/layout.hpp"

namespace peerlane::transfer {
namespace {

using Ask = Frame::Ask;

constexpr std::uint64_t min_segment = backend::Segment::min_bytes;
constexpr std::uint64_t largest_relay = std::uint64_t{256} << 20;
constexpr std::uint64_t slot_unit = 256;

Failure gone() { return make_failure(Errc::not_found, "the send is over"); }

}  // namespace

// It is asked in the name of a send, so a peer can map only slabs that it has been sent a part of.
void Exporter::take_ask(const Frame& frame, std::string_view body) {
  require_frame(jobs_ < Frame::max_asks, "more than {} asks at once", Frame::max_asks);
  const PeerTransfer* const send = session_.sends.ready_send(frame.serial);
  if (send == nullptr) return refuse(frame, gone());
  switch (static_cast<Ask>(frame.kind)) {
    case Ask::device: return give_device(frame, *send, body);
    case Ask::segment: return give_segment(frame, *send);
    case Ask::relay: return give_relay(frame, *send);
    case Ask::layout:
      require_frame(send->view.pattern && !send->segments.empty(), "an ask for no layout");
      if (const auto encoded =
              encode_layout(*send->view.pattern, {send->segments.data(), send->segments.size()}))
        return session_.send_frame({.type = Frame::Type::give, .serial = frame.second}, *encoded);
  }
  refuse(frame, make_failure(Errc::resource_limit, "it cannot be described"));
}

void Exporter::refuse(const Frame& ask, const Failure& cause) {
  session_.send_failure({.type = Frame::Type::give, .serial = ask.second}, cause);
}

void Exporter::give_device(const Frame& ask, const PeerTransfer& send,
                           std::string_view receivers_gpu) {
  backend::Context& context = send.server->context();
  const std::string& gpu = context.info().uuid;
  if (!gpu.empty() && gpu == receivers_gpu) shared_gpus_.insert(send.device_index);
  if (gpu.empty() || receivers_gpu.empty() || gpu == receivers_gpu)
    return session_.send_frame({.type = Frame::Type::give, .serial = ask.second}, gpu);
  export_later(
      ask, gpu,
      [&context, &threads = threads_] {
        std::shared_ptr<backend::Segment> segment = context.make_segment(min_segment);
        if (segment)
          threads.with_late_end(std::make_shared<Probe>(context))->write(segment->extent().begin);
        return segment;
      },
      [](const ExportReply&) {});
}

void Exporter::give_segment(const Frame& ask, const PeerTransfer& send) {
  const auto name = std::find_if(send.segments.begin(), send.segments.end(),
                                 [&](const auto& each) { return each.id == ask.first; });
  require_frame(name != send.segments.end(), "an ask for a segment of no send");
  memory::Registry& registry = *send.server->registry;
  const auto note_handle = [this, &registry, range = *name](const ExportReply&) {
    const auto release =
        std::make_shared<net::Done>(link_.guarded([this, id = range.id](const Failure&) {
          session_.send_frame({.type = Frame::Type::release, .first = id});
          releases_.erase(id);
        }));
    // The segment may outlive the connection by far, and must not keep it.
    const auto revoke = [weak = std::weak_ptr(release)] {
      if (const auto tell = weak.lock()) (*tell)({});
    };
    if (!registry.add_handle(range, session_.peer(), revoke)) raise(gone());
    releases_[range.id] = release;
  };
  export_later(
      ask, {}, [&registry, range = *name] { return registry.segment_of(range); }, note_handle);
}

void Exporter::give_relay(const Frame& ask, const PeerTransfer& send) {
  const std::size_t device = send.device_index;
  const std::uint64_t usual = std::clamp(
      session_.limits().staging_bytes / min_segment * min_segment, min_segment, largest_relay);
  // Processes on one GPU get time slices, and a switch costs far more than the copies in it.
  const std::uint64_t wanted =
      shared_gpus_.contains(device) ? std::min(4 * usual, largest_relay) : usual;
  // Two devices of the receiver's may ask at once, and the mapper takes one at a time.
  export_later(
      ask, {},
      [&context = send.server->context(), &threads = threads_, usual, wanted,
       &made = made_[device]] {
        std::shared_ptr<backend::Segment> segment = made.lock();
        if (segment) return segment;
        if (wanted > usual) attempt([&] { segment = context.make_segment(wanted); });
        if (!segment) segment = context.make_segment(usual);
        if (segment) made = segment = threads.with_late_end(std::move(segment));
        return segment;
      },
      [this, device](const ExportReply& reply) { relays_.try_emplace(device, reply.segment); });
}

void Exporter::close() {
  relays_.clear();
  releases_.clear();
}

void Exporter::export_later(const Frame& ask, std::string body,
                            std::function<std::shared_ptr<backend::Segment>()> find,
                            std::function<void(const ExportReply&)> keep) {
  ++jobs_;
  const auto reply = std::make_shared<ExportReply>();
  net::Done give = link_.guarded(
      [this, ask, reply, body = std::move(body), keep = std::move(keep)](const Failure& failure) {
        --jobs_;
        const Failure refusal = failure ? failure : attempt([&] {
          keep(*reply);
          if (!link_.side_socket()->send(ask.second, &reply->memory.file))
            raise(Errc::resource_limit, "a descriptor could not be passed; check `ulimit -n`");
        });
        if (refusal) return refuse(ask, refusal);
        session_.send_frame({.type = Frame::Type::give,
                             .kind = 1,
                             .serial = ask.second,
                             .first = reply->memory.offset,
                             .second = reply->memory.bytes},
                            body);
      });
  threads_.mapper.post(
      [&threads = threads_, reply, find = std::move(find), give = std::move(give)] {
        give(attempt([&] {
          std::shared_ptr<backend::Segment> segment = find();
          if (!segment) raise(Errc::unavailable, "the device has no such memory to export");
          reply->segment = threads.with_late_end(std::move(segment));
          reply->memory = reply->segment->open();
        }));
      });
}

std::optional<std::uint64_t> Exporter::Track::find_room(std::uint64_t bytes) const {
  if (slots.empty()) return places.begin;
  const std::uint64_t oldest = slots.front().place.begin;
  const std::uint64_t next = slots.back().place.end;
  if (next + bytes <= (next > oldest ? places.end : oldest)) return next;
  return next > oldest && places.begin + bytes <= oldest ? std::optional(places.begin)
                                                         : std::nullopt;
}

bool Exporter::Track::free(std::uint64_t place) {
  const auto slot = std::find_if(slots.begin(), slots.end(),
                                 [&](const Slot& each) { return each.place.begin == place; });
  if (slot == slots.end()) return false;
  slot->is_free = true;
  while (!slots.empty() && slots.front().is_free) slots.pop_front();
  return true;
}

void Exporter::relay(PeerTransferPtr send) {
  const auto found = relays_.find(send->device_index);
  require_frame(found != relays_.end() && send->view.size() > 0, "a relay that it never asked for");
  Relay& relay = found->second;
  // More of the small ones than fit there may as well wait with the large.
  const bool is_small = send->view.size() <= 64 << 10 && relay.small.sends.size() < 8;
  (is_small ? relay.small : relay.large).sends.add(std::move(send));
  flush();
}

void Exporter::flush() {
  for (auto& entry : relays_) {
    Relay& relay = entry.second;
    for (Track* track : {&relay.small, &relay.large}) {
      track->sends.pump(
          relay_chunk_bytes(relay.segment->extent().size()),
          [&](std::uint64_t bytes) { return track->find_room(bytes).has_value(); },
          [&](const PeerTransferPtr& send, std::uint64_t offset, std::uint64_t bytes) {
            start_chunk(relay, *track, send, offset, bytes);
          });
    }
  }
}

void Exporter::start_chunk(Relay& relay, Track& track, const PeerTransferPtr& send,
                           std::uint64_t offset, std::uint64_t bytes) {
  const std::uint64_t place = *track.find_room(bytes);
  track.slots.push_back({{place, place + round_up(bytes, slot_unit)}});
  const Address start = relay.segment->extent().begin + place;
  copy_chunk(link_, send, offset, {start, start + bytes}, true,
             [this, &track, kept = relay.segment, send, offset, place] {
               if (send->session == nullptr) return void(track.free(place));
               session_.send_frame({.type = Frame::Type::relayed,
                                    .serial = send->serial,
                                    .first = offset,
                                    .second = place},
                                   std::string(1, static_cast<char>(send->device_index)));
             });
}

void Exporter::take_drained(const Frame& frame, std::string_view body) {
  const auto found =
      body.size() == 1 ? relays_.find(static_cast<std::uint8_t>(body[0])) : relays_.end();
  require_frame(found != relays_.end() &&
                    (frame.second < relay_small_bytes ? found->second.small : found->second.large)
                        .free(frame.second),
                "the end of a chunk that was not relayed");
}

}  // namespace peerlane::transfer
