#include "transfer/transports/chunk_pipeline.hpp"

#include "memory/host_copy.hpp"
#include "transfer/peer/peer_context.hpp"

namespace peerlane::transfer {

void copy_chunk(Link& link, const PeerTransferPtr& half, std::uint64_t offset, Extent staged,
                bool on_device, std::function<void()> then) {
  net::Done done = link.tracked(half, std::move(then));
  const bool sends = half->side == Side::send;
  if (sends) ++half->chunks;
  const Selection part = half->view.part(offset, staged.size());
  const Selection to = sends ? Selection{staged} : part;
  const Selection from = sends ? part : Selection{staged};
  device::DeviceServer& server = *half->server;
  if (on_device)
    return server.move({to, from, half->ends(), server.copier.plan(to, from, half->ends()),
                        &half->is_over, std::move(done)});
  if (half->reach != backend::Reach::host && part.size() > 0)
    return server.copy(sends ? device::Direction::download : device::Direction::upload, part,
                       staged.begin, std::move(done));
  link.context.network->post([to, from, done = std::move(done)] {
    memory::copy_now(to, from);
    done({});
  });
}

std::uint64_t note_arrival(PeerTransfer& receive, std::uint64_t offset, std::uint64_t chunk_bytes) {
  const std::uint64_t size = receive.view.size();
  const std::uint64_t index = offset / chunk_bytes;
  if (receive.arrived.empty()) receive.arrived.resize(size == 0 ? 1 : (size - 1) / chunk_bytes + 1);
  require_frame(
      offset % chunk_bytes == 0 && index < receive.arrived.size() && !receive.arrived[index],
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

template <class Take>
void ChunkPipeline::give_memory(Chunk chunk, Take then) {
  const std::uint64_t bytes = chunk.frame.length;
  if (bytes == 0 || (chunk.memory = staging_.reuse(bytes, chunk.on_device))) return then(chunk, {});
  const auto late = std::make_shared<Chunk>(std::move(chunk));
  staging_.post([&staging = staging_, late, bytes,
                 done = link_.guarded([late, then = std::move(then)](const Failure& failure) {
                   then(*late, failure);
                 })] {
    done(attempt([&] {
      if (late->on_device) late->memory = staging.allocate(bytes, true);
      late->on_device = late->memory != nullptr;
      if (!late->memory) late->memory = staging.allocate(bytes, false);
      if (!late->memory)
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
  for (const bool small : {true, false}) {
    Budget& budget = queues(small).out;
    queues(small).sends.pump(
        link_.terms.chunk_bytes, [&](std::uint64_t bytes) { return budget.allows(bytes); },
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
  chunk.on_device = chunk.frame.length > 0 && wire.stages_on_device(*send);
  give_memory(std::move(chunk),
              [this, send, &wire, make_room](const Chunk& given, const Failure& failure) {
                if (failure) link_.session.abort(*send, failure);
                if (send->session == nullptr) return make_room();
                copy_chunk(link_, send, given.frame.first, given.extent(), given.on_device,
                           [send, &wire, make_room, given] {
                             send->session != nullptr ? wire.send(given, make_room) : make_room();
                           });
              });
}

void ChunkPipeline::expect(Chunk chunk, Then fetch) {
  const std::uint64_t bytes = chunk.frame.length;
  Queues& waiting = queues(chunk.is_small);
  require_frame((chunk.is_small ? is_small(bytes) : bytes <= link_.terms.chunk_bytes) &&
                    waiting.expected.size() < std::size_t{1} << 24,
                "a chunk of {} bytes", bytes);
  waiting.expected.emplace_back(std::move(chunk), std::move(fetch));
  fetch_expected(waiting);
}

void ChunkPipeline::fetch_expected(Queues& waiting) {
  while (!waiting.expected.empty() &&
         waiting.in.allows(waiting.expected.front().first.frame.length)) {
    auto next = std::move(waiting.expected.front());
    waiting.expected.pop_front();
    waiting.in.used += next.first.frame.length;
    give_memory(std::move(next.first),
                [fetch = std::move(next.second)](const Chunk& given, const Failure& failure) {
                  failure ? raise(failure) : fetch(given);
                });
  }
}

void ChunkPipeline::land(const Chunk& chunk, Route route,
                         void (Receives::*complete)(PeerTransfer&)) {
  const std::uint64_t bytes = chunk.frame.length;
  const auto make_room = [this, &waiting = queues(chunk.is_small), bytes] {
    waiting.in.used -= bytes;
    fetch_expected(waiting);
  };
  const PeerTransferPtr receive = link_.session.receives.receive_of(chunk.frame.serial, route);
  if (!receive) return make_room();
  const std::uint64_t due = note_arrival(*receive, chunk.frame.first, link_.terms.chunk_bytes);
  require_frame(bytes == due, "a chunk of {} bytes in place of {}", bytes, due);
  copy_chunk(link_, receive, chunk.frame.first, chunk.extent(), chunk.on_device,
             [this, receive, complete, make_room, kept = chunk.memory] {
               if (completes(*receive)) (link_.session.receives.*complete)(*receive);
               make_room();
             });
}

void ChunkPipeline::close() {
  for (Queues& each : queues_) {
    each.sends.clear();
    each.expected.clear();
  }
}

}  // namespace peerlane::transfer
