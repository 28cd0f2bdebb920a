#include "transfer/transports/ipc/imports.hpp"

#include "backend/host/shared_arena.hpp"
#include "base/log.hpp"
#include "transfer/peer/peer_context.hpp"
#include "transfer/transports/ipc/peer_probe.hpp"
#include "transfer/transports/ipc/relays.hpp"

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

bool is_for_push(const Import& import) { return std::get<1>(import.key) >= Relays::id_of(0, true); }

}  // namespace

Imports::Imports(Link& link, IpcContext& shared, std::shared_ptr<const Neighbour> owner,
                 std::function<void(const PeerTransferPtr&)> resume)
    : link_(link), shared_(shared), owner_(std::move(owner)), resume_(std::move(resume)) {}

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

ImportPtr Imports::need(const PeerTransferPtr& half, Frame::Ask kind, std::uint64_t id) {
  const Import::Key key{kind, id, &half->server->context()};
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
    import = cache_[key] = shared_.with_late_end(std::make_shared<Import>(key));
    if (recency != nullptr) import->recency = recency->insert(recency->end(), key);
    if (kind == Frame::Ask::segment) {
      ++shared_.mappings;
      // The users of `mapped_` are the mappings that count against the limit.
      const auto uncount = [own = mapped_](auto* all) { --*all; };
      import->count = {&shared_.mappings, uncount};
    }
    if (kind != Frame::Ask::device || !find_device(import, *half)) unasked_.push_back(import);
  }
  if (!import->is_awaited) return import;
  import->waiting.push_back(half);
  ++IpcState::of(*half).awaited;
  ask_more();
  return import;
}

bool Imports::has(const PeerTransfer& half, Frame::Ask kind, std::uint64_t id) const {
  const auto found = cache_.find({kind, id, &half.server->context()});
  return found != cache_.end() && !found->second->is_awaited && !found->second->obstacle;
}

bool Imports::find_device(const ImportPtr& import, const PeerTransfer& half) {
  backend::Context& context = half.server->context();
  const std::string& gpu = owner_->gpu_of(half.partners_place.device);
  const std::string& own_gpu = context.info().uuid;
  import->is_across = gpu != own_gpu && !gpu.empty() && !own_gpu.empty();
  if (import->is_across) return false;
  if (gpu != own_gpu) import->obstacle = RouteReason::other_kind;
  import->is_awaited = !import->obstacle && is_for_push(*import);
  if (import->is_awaited)
    run_later(import,
              [this, &context] { return shared_.pin(owner_->own_board, context), std::nullopt; });
  return true;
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
    const PeerTransfer& asker = *import->asker;
    const bool of_exposure = IpcState::of(asker).is_access;
    session_.send_frame({.type = Frame::Type::ask,
                         .kind = static_cast<std::uint8_t>(kind),
                         .pushes = asker.side == Side::send,
                         .of_exposure = of_exposure,
                         .serial = of_exposure ? asker.access->exposed().id : asker.serial,
                         .first = id,
                         .second = last_ticket_});
  }
}

void Imports::take_reply(const Frame& frame, std::string_view body) {
  const auto answered = asked_.extract(frame.serial);
  require_frame(!answered.empty(), "what was not asked for");
  const ImportPtr& import = answered.mapped();
  if (frame.error != 0) {
    // A half that is over cannot vouch for anything, but another that waits may.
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
  map_later(import, frame, body);
}

backend::Export Imports::read_export(const Frame& reply, std::string_view body) {
  backend::Export memory{{}, {reply.second}, reply.first, reply.second};
  if (reply.kind == 2) {
    require_frame(body.size() == 64 && reply.second > 0, "an IPC handle of {} bytes", body.size());
    memory.part_bytes.clear();
    memory.ipc_handle = body;
    return memory;
  }
  require_frame(
      reply.kind == 1 && body.size() % 8 == 0 && body.size() / 8 <= backend::Export::max_parts,
      "a segment of the kind {}", reply.kind);
  if (!body.empty()) memory.part_bytes.resize(body.size() / 8);
  body.copy(reinterpret_cast<char*>(memory.part_bytes.data()), body.size());
  std::uint64_t left = memory.bytes;
  for (const std::uint64_t bytes : memory.part_bytes) {
    require_frame(bytes > 0 && bytes % 4096 == 0 && bytes <= left, "a segment of {} bytes", bytes);
    left -= bytes;
  }
  require_frame(left == 0, "a segment of {} bytes", memory.bytes);
  memory.files = link_.channel()->socket().take(reply.serial);
  return memory;
}

void Imports::map_later(const ImportPtr& import, const Frame& reply, std::string_view body) {
  const auto memory = std::make_shared<backend::Export>(read_export(reply, body));
  const bool is_handle = !memory->ipc_handle.empty();
  require_frame((!is_handle || kind_of(*import) == Frame::Ask::segment) &&
                    (!import->is_across || memory->bytes >= 2 * Probe::bytes),
                "a segment of {} bytes", memory->bytes);
  const std::uint64_t relay = kind_of(*import) == Frame::Ask::relay ? std::get<1>(import->key) : 0;
  if ((relay & Relays::host_bit) != 0 ||
      (kind_of(*import) == Frame::Ask::segment &&
       import->asker->partners_place.kind == Place::Kind::host_stage))
    return map_host_later(import, memory, (relay & Relays::unpinned_bit) == 0);
  if (is_handle) import->sharing = backend::Sharing::ipc_handle;
  run_later(import,
            [this, asker = import->asker, import, memory,
             gpu = owner_->gpu_of(import->asker->partners_place.device),
             receipt = is_handle ? receipt_for(*import) : nullptr]() -> std::optional<RouteReason> {
              const backend::Export taken = std::move(*memory);
              if (taken.files.size() != taken.part_bytes.size())
                raise(Errc::resource_limit, "its descriptor was lost; check `ulimit -n`");
              if (import->is_across) {
                if (is_for_push(*import)) shared_.pin(owner_->own_board, asker->server->context());
                return probe_peer(link_, shared_, asker, gpu, taken, is_for_push(*import));
              }
              import->mapping = asker->server->context().map(taken);
              if (!receipt) return {};
              // The peer hears of it only once the handle is closed.
              using Borrowed =
                  std::pair<std::shared_ptr<void>, std::shared_ptr<const backend::Mapping>>;
              const auto borrowed = shared_.with_end_at_trim(
                  std::make_shared<Borrowed>(receipt, std::move(import->mapping)));
              import->mapping = {borrowed, borrowed->second.get()};
              return {};
            });
}

// A later push into a stage needs the board, and may have found no peer's GPU to pin that for.
void Imports::map_host_later(const ImportPtr& import, std::shared_ptr<backend::Export> memory,
                             bool pins) {
  run_later(import, [this, import, memory = std::move(memory), pins,
                     &context = import->asker->server->context()] {
    const backend::Export taken = std::move(*memory);
    if (taken.files.empty())
      raise(Errc::resource_limit, "its descriptor was lost; check `ulimit -n`");
    if (kind_of(*import) == Frame::Ask::segment && !context.is_host() && owner_->own_board)
      shared_.pin(owner_->own_board, context);
    import->mapping =
        pins ? shared_.map_host_memory(context, taken) : backend::host::map_segment(taken);
    return std::nullopt;
  });
}

void Imports::run_later(const ImportPtr& import, std::function<std::optional<RouteReason>()> job) {
  ++mapping_;
  const auto obstacle = std::make_shared<std::optional<RouteReason>>();
  net::Done done = link_.guarded([this, import, obstacle](const Failure& failure) {
    --mapping_;
    if (failure)
      log::info(
          fmt::format("cannot map memory of {}: {}", quote(session_.peer()), failure->what()));
    settle(import, failure ? why_refused(*import) : *obstacle);
  });
  shared_.mapper().post([obstacle, job = std::move(job), done = std::move(done)] {
    done(attempt([&] { *obstacle = job(); }));
  });
}

std::shared_ptr<void> Imports::receipt_for(const Import& import) {
  const std::uint64_t segment = std::get<1>(import.key);
  const auto report = reports_.insert(reports_.end(), nullptr);
  *report = std::make_shared<net::Done>(link_.guarded([this, report, segment](const Failure&) {
    session_.send_frame({.type = Frame::Type::closed, .first = segment});
    reports_.erase(report);
  }));
  // It may outlive the connection by far, and must not keep it.
  return {this,
          [board = owner_->board, count = import.count, weak = std::weak_ptr(*report)](void*) {
            if (const auto tell = weak.lock()) (*tell)({});
          }};
}

void Imports::trim() {
  for (auto entry = cache_.begin(); entry != cache_.end();) {
    const bool is_idle =
        entry->second->sharing == backend::Sharing::ipc_handle && entry->second.use_count() == 1;
    entry = is_idle ? drop(entry) : std::next(entry);
  }
}

void Imports::settle(const ImportPtr& import, std::optional<RouteReason> obstacle) {
  import->is_awaited = false;
  import->asker = nullptr;
  import->obstacle = obstacle;
  // A refusal may come of a shortage that passes.
  if (obstacle == why_refused(*import))
    import->retry_at = Clock::now() + std::chrono::seconds(import->is_across ? 10 : 1);
  for (const PeerTransferPtr& half : std::exchange(import->waiting, {})) {
    if (half->session != nullptr && --IpcState::of(*half).awaited == 0) resume_(half);
  }
  ask_more();
}

void Imports::take_release(const Frame& frame) {
  const auto kind = static_cast<Frame::Ask>(frame.kind);
  require_frame(recency_of(kind) != nullptr, "a release of the kind {}", frame.kind);
  auto entry = cache_.lower_bound({kind, frame.first, nullptr});
  while (entry != cache_.end() && kind_of(*entry->second) == kind &&
         std::get<1>(entry->first) == frame.first)
    entry = drop(entry);
}

void Imports::close() {
  if (!reports_.empty())
    log::info(fmt::format("{} allocations of {} stay mapped, and so allocated, until trim()",
                          reports_.size(), quote(session_.peer())));
  cache_.clear();
  unasked_.clear();
  asked_.clear();
  reports_.clear();
}

}  // namespace peerlane::transfer
