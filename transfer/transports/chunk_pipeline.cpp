#include "transfer/transports/chunk_pipeline.hpp"

#include "transfer/peer/peer_context.hpp"

namespace peerlane::transfer {
namespace {

void place_in_stage(Chunk& chunk, const PeerTransfer& half) {
  chunk.memory = {half.stage.memory, half.stage.memory.get() + chunk.frame.first};
  chunk.is_in_stage = true;
}

}  // namespace

std::uint64_t note_arrival(PeerTransfer& receive, std::uint64_t offset, std::uint64_t chunk_bytes) {
  const std::uint64_t size = receive.view.size();
  const std::uint64_t index = offset / chunk_bytes;
  if (receive.arrived.empty()) receive.arrived.resize(size == 0 ? 1 : (size - 1) / chunk_bytes + 1);
  require_frame(offset % chunk_bytes == 0 && offset <= size && index < receive.arrived.size() &&
                    !receive.arrived[index],
                "a chunk at {} of a transfer of {}", offset, size);
  receive.arrived[index] = true;
  return std::min(chunk_bytes, size - offset);
}

std::uint64_t ChunkPipeline::chunk_bytes(const Limits& limits) noexcept {
  return std::clamp<std::uint64_t>(std::bit_floor(limits.staging_bytes / 32), 1 << 10, 2 << 20);
}

ChunkPipeline::ChunkPipeline(Link& link, Staging& staging) : link_(link), staging_(staging) {
  const std::uint64_t sixteenth = link.context.limits.staging_bytes / 16;
  queues(true).in.max = queues(true).out.max = sixteenth;
  queues(false).in.max = queues(false).out.max = 7 * sixteenth;
}

void ChunkPipeline::prepare(PeerTransfer& half) {
  constexpr std::size_t reserve_chunks = 2;
  if (staging_.context.is_host() || half.view.size() == 0) return;
  if (half.server->has_steps() && !half.reach.is_pinned)
    half.stage = {staging_.stage_on_host(half.view.size())};
  if (half.stage) return;
  Supply& supply = half.side == Side::send ? outbound_ : inbound_;
  std::vector<std::shared_ptr<std::byte>> blocks;
  link_.locked(false, [&] { blocks.resize(reserve_chunks - supply.reserve.size()); });
  if (blocks.empty()) return;
  attempt([&] {
    for (auto& block : blocks) block = staging_.allocate(link_.terms.chunk_bytes);
  });
  link_.locked(false, [&] {
    for (auto& block : blocks) {
      if (block && supply.reserve.size() < reserve_chunks)
        supply.reserve.push_back(std::move(block));
    }
    if (!flush_soon_)
      flush_soon_ = std::make_shared<std::function<void()>>(
          [&network = *link_.context.network, flush = link_.guarded([](const Failure&) {})] {
            network.post([flush] { flush({}); });
          });
  });
}

void ChunkPipeline::give_memory(Supply& supply, Chunk chunk, Given then) {
  if (chunk.frame.length == 0 || chunk.is_in_stage) return then(chunk, {});
  supply.waiting.emplace_back(std::move(chunk), std::move(then));
  feed(supply);
}

void ChunkPipeline::feed(Supply& supply) {
  while (!supply.waiting.empty()) {
    Chunk& first = supply.waiting.front().first;
    if (!first.memory) first.memory = staging_.reuse(first.frame.length);
    if (!first.memory) grow(supply);
    if (!first.memory) first.memory = borrow(supply);
    if (!first.memory) return;
    const auto [chunk, then] = std::move(supply.waiting.front());
    supply.waiting.pop_front();
    then(chunk, {});
  }
}

std::shared_ptr<std::byte> ChunkPipeline::borrow(Supply& supply) {
  const auto free = std::ranges::find(supply.reserve, 1, &std::shared_ptr<std::byte>::use_count);
  if (free == supply.reserve.end()) return {};
  return {free->get(), [block = *free, weak = std::weak_ptr(flush_soon_)](std::byte*) mutable {
            block.reset();
            if (const auto flush_soon = weak.lock()) (*flush_soon)();
          }};
}

// Whichever chunk is first by then gets the memory, or else the pool keeps it.
void ChunkPipeline::grow(Supply& supply) {
  if (std::exchange(supply.is_growing, true)) return;
  const auto made = std::make_shared<Chunk>(supply.waiting.front().first);
  const net::Done give = link_.guarded([this, &supply, made](const Failure& failure) {
    supply.is_growing = false;
    const Chunk given = std::exchange(*made, {});
    if (supply.waiting.empty()) return;
    if (failure) {
      const auto [chunk, then] = std::move(supply.waiting.front());
      supply.waiting.pop_front();
      return then(chunk, failure);
    }
    Chunk& first = supply.waiting.front().first;
    if (first.frame.length <= given.frame.length) first.memory = given.memory;
  });
  staging_.post([&staging = staging_, made, give] {
    give(attempt([&] {
      const std::uint64_t bytes = made->frame.length;
      made->memory = staging.allocate(bytes);
      if (!made->memory)
        raise(Errc::out_of_memory, "{} bytes cannot be pinned for staging; free host memory",
              bytes);
    }));
  });
}

void ChunkPipeline::add(PeerTransferPtr send, Wire& wire) {
  wires_[send->choice->route] = &wire;
  Queues& waiting = queues(is_small(send->view.size()));
  waiting.sends.add(std::move(send));
}

void ChunkPipeline::flush() {
  if (wires_.empty() && inbound_.waiting.empty()) return;
  for (Supply* supply : {&inbound_, &outbound_}) {
    if (!supply->waiting.empty()) feed(*supply);
  }
  for (const bool small : {true, false}) {
    if (queues(small).sends.size() == 0) continue;
    Budget& budget = queues(small).out;
    queues(small).sends.pump(
        [&](const PeerTransfer&) { return link_.terms.chunk_bytes; },
        [&](const PeerTransfer& send, std::uint64_t offset, std::uint64_t bytes) {
          return budget.allows(bytes) &&
                 (send.session == nullptr || !send.stage.is_pinned() ||
                  send.stage.progress[offset / piece_bytes(link_, send)] != 0);
        },
        [&](const PeerTransferPtr& send, std::uint64_t offset, std::uint64_t bytes) {
          budget.used += bytes;
          start_chunk(send, {{.length = static_cast<std::uint32_t>(bytes),
                              .serial = send->serial,
                              .first = offset},
                             small});
        });
  }
}

void ChunkPipeline::start_chunk(const PeerTransferPtr& send, Chunk chunk) {
  Wire& wire = *wires_.at(send->choice->route);
  const auto make_room = [&budget = queues(chunk.is_small).out, bytes = chunk.frame.length] {
    budget.used -= bytes;
  };
  if (send->stage.is_pinned()) place_in_stage(chunk, *send);
  give_memory(outbound_, std::move(chunk),
              [this, send, &wire, make_room](const Chunk& given, const Failure& failure) {
                if (failure) link_.session.abort(*send, failure);
                if (send->session == nullptr) return make_room();
                ++send->chunks;
                if (given.is_in_stage) return wire.send(given, make_room);
                copy_with_host(link_, send, given.frame.first, given.extent(),
                               [send, &wire, make_room, given] {
                                 send->session != nullptr ? wire.send(given, make_room)
                                                          : make_room();
                               });
              });
}

void ChunkPipeline::expect(Chunk chunk, Route route, Then fetch) {
  const std::uint64_t bytes = chunk.frame.length;
  Queues& waiting = queues(chunk.is_small);
  require_frame((chunk.is_small ? is_small(bytes) : bytes <= link_.terms.chunk_bytes) &&
                    waiting.expected.size() < std::size_t{1} << 24,
                "a chunk of {} bytes", bytes);
  if (const PeerTransferPtr receive = link_.session.receives.receive_of(chunk.frame.serial, route);
      receive && receive->stage.is_pinned()) {
    take_note(*receive, chunk);
    place_in_stage(chunk, *receive);
    return fetch(chunk);
  }
  waiting.expected.emplace_back(std::move(chunk), std::move(fetch));
  fetch_expected(waiting);
}

void ChunkPipeline::fetch_expected(Queues& waiting) {
  while (!waiting.expected.empty() &&
         waiting.in.allows(waiting.expected.front().first.frame.length)) {
    auto next = std::move(waiting.expected.front());
    waiting.expected.pop_front();
    waiting.in.used += next.first.frame.length;
    give_memory(inbound_, std::move(next.first),
                [fetch = std::move(next.second)](const Chunk& given, const Failure& failure) {
                  failure ? raise(failure) : fetch(given);
                });
  }
}

void ChunkPipeline::take_note(PeerTransfer& receive, const Chunk& chunk) const {
  const std::uint64_t due = note_arrival(receive, chunk.frame.first, link_.terms.chunk_bytes);
  require_frame(chunk.frame.length == due, "a chunk of {} bytes in place of {}", chunk.frame.length,
                due);
}

void ChunkPipeline::land(const Chunk& chunk, Route route,
                         void (Receives::*complete)(PeerTransfer&)) {
  const PeerTransferPtr receive = link_.session.receives.receive_of(chunk.frame.serial, route);
  const auto count = [this, receive, complete] {
    if (completes(*receive)) (link_.session.receives.*complete)(*receive);
  };
  if (chunk.is_in_stage) {
    if (!receive) return;
    note_staged(receive, chunk.frame.first);
    return count();
  }
  const auto make_room = [this, &waiting = queues(chunk.is_small), bytes = chunk.frame.length] {
    waiting.in.used -= bytes;
    fetch_expected(waiting);
  };
  if (!receive) return make_room();
  take_note(*receive, chunk);
  copy_with_host(link_, receive, chunk.frame.first, chunk.extent(),
                 [count, make_room, kept = chunk.memory] {
                   count();
                   make_room();
                 });
}

void ChunkPipeline::note_staged(const PeerTransferPtr& receive, std::uint64_t offset) {
  const std::uint64_t piece = piece_bytes(link_, *receive);
  const std::uint64_t start = offset / piece * piece;
  const std::uint64_t bytes = std::min(piece, receive->view.size() - start);
  auto& progress = receive->stage.progress;
  progress.resize((receive->view.size() - 1) / piece + 1);
  if (++progress[offset / piece] * link_.terms.chunk_bytes >= bytes)
    drain_stage(link_, receive, start, bytes);
}

void ChunkPipeline::close() {
  for (Queues& each : queues_) {
    each.sends.clear();
    each.expected.clear();
  }
  inbound_ = outbound_ = {};
  flush_soon_.reset();
}

}  // namespace peerlane::transfer
