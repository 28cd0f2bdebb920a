#include "transfer/transports/ipc/imports.hpp"

#include "base/log.hpp"
#include "device/copier.hpp"
#include "transfer/probe.hpp"

namespace peerlane::transfer {
namespace {

constexpr std::size_t max_layouts = 4096;

Frame::Ask kind_of(const Import& import) { return std::get<Frame::Ask>(import.key); }

RouteReason why_refused(const Import& import) {
  switch (kind_of(import)) {
    case Frame::Ask::device: return RouteReason::gpu_out_of_reach;
    case Frame::Ask::segment: return RouteReason::mapping_refused;
    case Frame::Ask::layout: return RouteReason::too_scattered;
    case Frame::Ask::relay: break;
  }
  return RouteReason::no_relay;
}

/// Null, or why what `memory` holds, which is a probe, cannot be read.
std::optional<RouteReason> try_probe(IpcThreads& threads, device::DeviceServer& server,
                                     const std::string& gpu, const backend::Export& memory) {
  backend::Context& context = server.context();
  if (!context.may_reach(gpu)) return RouteReason::no_peer_access;
  context.check_not_stuck();
  const auto mapping = threads.with_late_end<backend::Mapping>(context.map(memory));
  if (threads.with_late_end(std::make_shared<Probe>(context))
          ->reads(mapping->extent().begin, server.copier.kernels()))
    return {};
  return RouteReason::wrong_probe;
}

}  // namespace

std::list<Import::Key>* Imports::recency_of(Frame::Ask kind) noexcept {
  return kind == Frame::Ask::segment  ? &segments_
         : kind == Frame::Ask::layout ? &layouts_
                                      : nullptr;
}

// Those that use it, or wait for it, keep it until they end.
Imports::Cache::iterator Imports::drop(Cache::iterator entry) {
  Import& import = *entry->second;
  if (import.recency) recency_of(kind_of(import))->erase(*std::exchange(import.recency, {}));
  if (import.layout) layout_bytes_ -= import.layout->bytes();
  return cache_.erase(entry);
}

ImportPtr Imports::need(const PeerTransferPtr& receive, Frame::Ask kind, std::uint64_t id) {
  const Import::Key key{kind, id, &receive->server->context()};
  std::list<Import::Key>* const recency = recency_of(kind);
  const auto found = cache_.find(key);
  ImportPtr import = found != cache_.end() ? found->second : nullptr;
  if (import && import->obstacle && Clock::now() >= import->retry_at) {
    drop(found);
    import = nullptr;
  }
  if (import) {
    if (recency != nullptr) recency->splice(recency->end(), *recency, *import->recency);
  } else {
    const std::uint64_t limit = session_.limits().ipc_mappings;
    // A quarter of the limit is left for those that are still being unmapped.
    const std::uint64_t max_kept = kind == Frame::Ask::segment ? limit - limit / 4 : max_layouts;
    if (recency != nullptr && recency->size() >= max_kept) drop(cache_.find(recency->front()));
    if (kind == Frame::Ask::segment && static_cast<std::uint64_t>(mapped_.use_count()) > limit)
      return {};
    import = cache_[key] = threads_.with_late_end(std::make_shared<Import>(key));
    if (recency != nullptr) import->recency = recency->insert(recency->end(), key);
    if (kind == Frame::Ask::segment) {
      ++threads_.mappings;
      // The users of `mapped_` are the mappings that count against the limit.
      const auto uncount = [own = mapped_](auto* all) { --*all; };
      import->count = {&threads_.mappings, uncount};
    }
    unasked_.push_back(import);
  }
  if (!import->is_awaited) return import;
  import->waiting.push_back(receive);
  ++Pull::of(*receive).awaited;
  ask_more();
  return import;
}

// Each answer may hold a descriptor until it is mapped, so few are under way at once.
void Imports::ask_more() {
  while (!unasked_.empty() && asked_.size() + mapping_ < Frame::max_asks) {
    const ImportPtr import = std::move(unasked_.front());
    unasked_.pop_front();
    std::erase_if(import->waiting,
                  [](const PeerTransferPtr& each) { return each->session == nullptr; });
    if (import->waiting.empty()) {
      const auto entry = cache_.find(import->key);
      if (entry != cache_.end() && entry->second == import) drop(entry);
      continue;
    }
    import->asker = import->waiting.front();
    asked_[++last_ticket_] = import;
    const auto [kind, id, context] = import->key;
    session_.send_frame({.type = Frame::Type::ask,
                         .kind = static_cast<std::uint8_t>(kind),
                         .serial = import->asker->serial,
                         .first = id,
                         .second = last_ticket_},
                        kind == Frame::Ask::device ? context->info().uuid : "");
  }
}

void Imports::take_reply(const Frame& frame, std::string_view body) {
  const auto answered = asked_.extract(frame.serial);
  require_frame(!answered.empty(), "what was not asked for");
  const ImportPtr& import = answered.mapped();
  const std::string& own_gpu = std::get<2>(import->key)->info().uuid;
  if (frame.error != 0) {
    // A send that is over cannot vouch for anything, but another that waits may.
    if (import->asker->session == nullptr) {
      unasked_.push_front(import);
      import->asker = nullptr;
      return ask_more();
    }
    log::info(fmt::format("{} exports nothing: {}", quote(session_.peer()), quote(body)));
    return settle(import, why_refused(*import));
  }
  if (kind_of(*import) == Frame::Ask::layout) {
    import->layout.emplace(body);
    if (import->recency) layout_bytes_ += import->layout->bytes();
    while (layout_bytes_ > session_.limits().view_table_bytes / 64)
      drop(cache_.find(layouts_.front()));
    return settle(import, {});
  }
  if (kind_of(*import) == Frame::Ask::device) {
    if (body == own_gpu) return settle(import, {});
    if (body.empty() || own_gpu.empty()) return settle(import, RouteReason::other_kind);
    import->is_across = true;
  }
  map_later(import, frame, body);
}

void Imports::map_later(const ImportPtr& import, const Frame& reply, std::string_view gpu) {
  require_frame(reply.kind == 1 && reply.second % 4096 == 0 &&
                    reply.second >= (import->is_across ? Probe::bytes : 1),
                "a segment of {} bytes", reply.second);
  ++mapping_;
  const auto memory = std::make_shared<backend::Export>(
      backend::Export{link_.side_socket()->take(reply.serial), reply.first, reply.second});
  const auto obstacle = std::make_shared<std::optional<RouteReason>>();
  net::Done done = link_.guarded([this, import, obstacle](const Failure& failure) {
    --mapping_;
    if (failure)
      log::info(
          fmt::format("cannot map memory of {}: {}", quote(session_.peer()), failure->what()));
    settle(import, failure ? why_refused(*import) : *obstacle);
  });
  threads_.mapper.post([&threads = threads_, &server = *import->asker->server, import, memory,
                        obstacle, gpu = std::string(gpu), done = std::move(done)] {
    const Failure failure = attempt([&] {
      if (!memory->file) raise(Errc::resource_limit, "its descriptor was lost; check `ulimit -n`");
      if (import->is_across) {
        *obstacle = try_probe(threads, server, gpu, *memory);
      } else {
        import->mapping = server.context().map(*memory);
      }
    });
    memory->file = {};
    done(failure);
  });
}

void Imports::settle(const ImportPtr& import, std::optional<RouteReason> obstacle) {
  import->is_awaited = false;
  import->asker = nullptr;
  import->obstacle = obstacle;
  // A refusal may come of a shortage that passes.
  if (obstacle == why_refused(*import))
    import->retry_at = Clock::now() + std::chrono::seconds(import->is_across ? 10 : 1);
  for (const PeerTransferPtr& receive : std::exchange(import->waiting, {})) {
    if (receive->session != nullptr && --Pull::of(*receive).awaited == 0) resume_(receive);
  }
  ask_more();
}

void Imports::take_release(const Frame& frame) {
  auto entry = cache_.lower_bound({Frame::Ask::segment, frame.first, nullptr});
  while (entry != cache_.end() && kind_of(*entry->second) == Frame::Ask::segment &&
         std::get<1>(entry->first) == frame.first)
    entry = drop(entry);
}

void Imports::close() {
  cache_.clear();
  unasked_.clear();
  asked_.clear();
}

}  // namespace peerlane::transfer
