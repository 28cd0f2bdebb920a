#include "runtime/one_sided_calls.hpp"

#include <future>

#include "views/views.hpp"

namespace peerlane::runtime {
namespace {

using detail::View;
using transfer::ExposurePtr;

/// Waits for the work that is queued on an exposure's bytes, and then lets peers find it.
struct ExposeOperation final : Operation {
  ExposeOperation(DeviceState& where, transfer::Peers& directory,
                  std::map<std::uint64_t, Operation*>& all, const transfer::Exposure& exposure)
      : Operation(where, Work::compute),
        peers(directory),
        openings(all),
        id(exposure.id),
        name(exposure.name) {
    starts = Start::when_succeeded;
    only_waits = true;
    mark_seen();  // Its failure is that of earlier work, or its caller's own doing.
  }
  [[nodiscard]] std::string describe() const override { return "expose " + quote(name); }
  void drive(const device::Done& done) override {
    peers.post([done] { done({}); });
  }
  std::shared_ptr<const void> conclude(Time /*now*/) override {
    openings.erase(id);
    for (const std::weak_ptr<transfer::Peer>& user : peers.exposures().open(id, failure)) {
      peers.post([user, exposure = id] {
        if (const transfer::PeerPtr peer = user.lock()) peer->note_open(exposure);
      });
    }
    return {};
  }

  transfer::Peers& peers;
  std::map<std::uint64_t, Operation*>& openings;
  const std::uint64_t id;
  const std::string name;
};

struct WithdrawOperation final : Operation {
  WithdrawOperation(DeviceState& any, transfer::Peers& directory, std::uint64_t exposure)
      : Operation(any, Work::compute), peers(directory), id(exposure) {
    starts = Start::when_finished;
    is_message = is_streaming = true;
  }
  [[nodiscard]] std::string describe() const override { return "withdraw"; }
  void drive(const device::Done& done) override {
    const auto finish = [done] { done({}); };
    if (!peers.exposures().await_end(id, finish)) peers.post(finish);
  }

  transfer::Peers& peers;
  const std::uint64_t id;
};

transfer::PeerTransferPtr message_of(const Notification& notification, const Tenant* tenant) {
  check_message_size(notification.bytes.size());
  auto message = std::make_shared<transfer::PeerTransfer>();
  message->id = notification.id;
  message->account = tenant != nullptr ? tenant->account.get() : nullptr;
  message->is_message = true;
  message->message.assign(reinterpret_cast<const char*>(notification.bytes.data()),
                          notification.bytes.size());
  return message;
}

}  // namespace

OneSidedCalls::OneSidedCalls(Scheduler& scheduler, scheduler::OperationStore& store,
                             transfer::Peers& peers, Transfers& transfers, const Devices& devices,
                             const Limits& limits, bool exports)
    : scheduler_(scheduler),
      store_(store),
      peers_(peers),
      transfers_(transfers),
      devices_(devices),
      view_pieces_(limits.view_pieces),
      exports_(exports) {
  // A peer that has mapped such memory would go on reading it.
  scheduler.on_device_lost([this](const Failure&) {
    for (const ExposurePtr& each : exposures_.list()) {
      if (attempt([&] { scheduler_.check_usable(*devices_[each->device_index]); }))
        revoke(each->id);
    }
  });
}

// Its last holder may be under any lock.
ExposurePtr OneSidedCalls::with_memory(transfer::Exposure made, View view) {
  DeviceState& device = memory_of(view).state;
  const auto regions = regions_of(view);
  {
    const Scheduler::Section section(scheduler_);
    if (const Failure failure = section.unusable(device)) raise(failure);
    for (Region* region : regions) ++region->uses;
    exposures_.begin(made.id);
  }
  return {new transfer::Exposure(std::move(made)),
          [this, &device, regions](transfer::Exposure* ended) {
            peers_.post([this, &device, regions, ended] {
              const std::uint64_t id = ended->id;
              delete ended;
              {
                Scheduler::Section section(scheduler_);
                for (Region* region : regions) section.release(device, *region);
              }
              exposures_.end(id);
            });
          }};
}

std::uint64_t OneSidedCalls::expose(std::string_view name, View view, const ExposeOptions& options,
                                    Tenant* tenant) {
  DeviceState& device = memory_of(view).state;
  peers_.start();
  transfer::Exposure made{.id = exposures_.next_id(),
                          .name = std::string(name),
                          .writable = options.writable,
                          .client = tenant != nullptr ? tenant->number : 0,
                          .space = tenant != nullptr ? tenant->space : 0,
                          .server = &device.server,
                          .device_index = device.index,
                          .view = view.selection(),
                          .reach = reach_of(view),
                          .manifest = view.manifest != nullptr ? *view.manifest : Manifest{},
                          .segments = {}};
  view.manifest = nullptr;  // Puts of parts would not keep tied parts alike.
  auto opening = store_.make<ExposeOperation>(device, peers_, openings_, made);
  touch(*opening, view, true, options.writable, view_pieces_);
  Preparation preparation = scheduler_.prepare(device, options.stream, tenant);
  if (exports_ && !view.extent.empty()) made.segments = exportable_ranges(view);
  peers_.prepare(made);
  const std::uint64_t id = made.id;
  exposures_.add(with_memory(std::move(made), view));
  Operation& operation = *scheduler_.submit(std::move(opening), std::move(preparation));
  Failure failure;
  {
    Scheduler::Section section(scheduler_);
    failure = operation.failure;
    if (!operation.settled()) openings_[id] = &operation;
    section.release(operation);
  }
  // That earlier work has failed is for `remote` to tell, whenever it happens.
  if (!failure || failure->code() == Errc::dependency_failed) return id;
  revoke(id);
  raise(failure);
}

void OneSidedCalls::revoke(std::uint64_t id) {
  for (const std::weak_ptr<transfer::Peer>& user : exposures_.remove(id)) {
    if (const transfer::PeerPtr peer = user.lock()) peer->note_withdrawal(id);
  }
  std::vector<LocalAccess*> accesses;
  {
    Scheduler::Section section(scheduler_);
    if (const auto opening = openings_.find(id); opening != openings_.end())
      section.graph().fail(*opening->second, transfer::withdrawn_failure());
    const auto found = local_accesses_.find(id);
    if (found == local_accesses_.end()) return;
    for (LocalAccess* access : found->second) accesses.emplace_back(access)->retain();
  }
  for (LocalAccess* access : accesses) {
    transfers_.abandon(*access, transfer::withdrawn_failure(), true);
    store_.release(access);
  }
}

// It passes every limit, since it must not settle early.
Operation* OneSidedCalls::withdraw(std::uint64_t id, Tenant* tenant) {
  if (tenant != nullptr && exposures_.owner_of(id).value_or(tenant->number) != tenant->number)
    raise(Errc::not_found, "this client has no exposure {}; only its owner can withdraw it", id);
  revoke(id);
  auto draft = store_.make<WithdrawOperation>(*devices_.front(), peers_, id);
  Preparation preparation = scheduler_.prepare(*devices_.front(), {}, tenant);
  Operation& operation = publish(draft);
  Scheduler::Section section(scheduler_);
  section.enter(operation, section.admission().closure(), preparation);
  return &operation;
}

Operation* OneSidedCalls::look_up(std::string_view peer, std::string_view name, Timeout timeout,
                                  Tenant* tenant) {
  // The exposure is mapped for this device.
  const auto gpu =
      std::ranges::find_if(devices_, [](auto& each) { return !each->context->is_host(); });
  DeviceState& device = gpu != devices_.end() ? **gpu : *devices_.front();
  const TransferOptions options{.peer = std::string(peers_.is_self(peer) ? "" : peer),
                                .timeout = timeout};
  auto half = store_.make<PeerOperation>(device, Side::receive, std::uint64_t{0}, backend::Reach{},
                                         Selection{}, options, tenant);
  const auto wanted =
      std::make_shared<const detail::Exposed>(detail::Exposed{options.peer, std::string(name)});
  half->is_message = true;
  half->peer_transfer->access = {{wanted, {}}, true};
  return transfers_.submit_to_peer(std::move(half), scheduler_.prepare(device, {}, tenant));
}

Operation* OneSidedCalls::access(Side side, View own, detail::RemoteView remote,
                                 const AccessOptions& options, Tenant* tenant) {
  const TransferOptions transfer{options.stream, remote.exposed->peer, options.timeout,
                                 options.route};
  auto notification = options.notify ? message_of(*options.notify, tenant) : nullptr;
  if (peers_.is_self(transfer.peer))
    return access_here(side, own, remote, transfer, std::move(notification), tenant);
  auto half = transfers_.make_half<PeerOperation>(side, 0, own, transfer, tenant);
  half->peer_transfer->access = {std::move(remote), false, std::move(notification)};
  return transfers_.post_to_peer(std::move(half), own, options.stream, tenant);
}

Operation* OneSidedCalls::access_here(Side side, View own, const detail::RemoteView& remote,
                                      const TransferOptions& options,
                                      transfer::PeerTransferPtr notification, Tenant* tenant) {
  const std::uint64_t id = remote.exposed->id;
  DeviceState& device = memory_of(own).state;
  auto ours = transfers_.make_half<LocalAccess>(side, 0, own, options, tenant);
  ours->manifest = {};  // The call has checked it.
  Preparation preparation = scheduler_.prepare(device, options.stream, tenant);
  ExposurePtr exposure;
  if (const Failure gone = attempt([&] { exposure = exposures_.find_open(id, {}); }))
    preparation.failure = gone;

  Selection bytes;
  if (exposure) {
    if (const Failure refusal = exposure->refusal(remote.exposed->size, side == Side::send))
      raise(refusal);
    bytes = placed_in(exposure->view, remote.bytes, view_pieces_);
    if (&exposure->server->context() == device.context.get() && !own.extent.empty() &&
        overlap(area_of(own, view_pieces_), footprint_of(bytes, view_pieces_).area))
      raise(Errc::invalid_argument, "its source and its destination overlap; use other bytes");
    exposure->server->copier.prepare(bytes);
  }
  auto theirs = store_.make<LocalAccess>(exposure ? *devices_[exposure->device_index] : device,
                                         transfer::opposite(side), std::uint64_t{0},
                                         exposure ? exposure->reach : backend::Reach{},
                                         std::move(bytes), options, tenant);
  const auto shared = ours->shared = theirs->shared = std::make_shared<LocalAccess::Shared>(
      LocalAccess::Shared{remote.exposed->name, side == Side::send});
  if (exposure && notification) shared->owner = peers_.find("", exposure->space);
  shared->notification = std::move(notification);
  shared->exposure = std::move(exposure);
  if (side == Side::receive) std::swap(ours, theirs);
  LocalAccess& send = *ours;
  Operation* const face = transfers_.submit_pair(std::move(ours), std::move(theirs), side, side,
                                                 std::move(preparation));
  {
    const Scheduler::Section section(scheduler_);
    if (face->settled() || face->failure) return face;
    shared->open = &local_accesses_;
    local_accesses_[id].insert(&send);
  }
  // It may have been withdrawn before it was listed.
  if (attempt([&] { exposures_.find_open(id, {}); })) revoke(id);
  return face;
}

void OneSidedCalls::close() {
  const std::vector<std::uint64_t> all = exposures_.close();
  for (const std::uint64_t id : all) revoke(id);
  for (const std::uint64_t id : all) {
    const auto ended = std::make_shared<std::promise<void>>();
    if (exposures_.await_end(id, [ended] { ended->set_value(); })) ended->get_future().wait();
  }
}

}  // namespace peerlane::runtime
