#include "node/handle_table.hpp"

namespace peerlane::node {
namespace {

using detail::Handles;

/// A device bounds those of all clients together, so no one client may take them all.
constexpr std::size_t max_open_profiles = 64;
constexpr std::size_t max_subscriptions = 256;

[[noreturn]] void refuse_handle(std::uint64_t handle, const char* kind) {
  raise(Errc::not_found,
        "this client has no {} {}; a handle is the serial of the request that made it, until its "
        "release",
        kind, handle);
}

/// What a view lists, or may have to once it is used.
std::uint64_t listed_pieces(const Buffer& buffer) {
  const detail::Layout* const layout = Handles::view(buffer).layout;
  return layout != nullptr ? layout->selection.pattern->places.size() : 0;
}

}  // namespace

template <class Kind>
const Kind& HandleTable::find(std::uint64_t handle, const char* kind) const {
  const auto found = held_.find(handle);
  if (found == held_.end() || !std::holds_alternative<Kind>(found->second))
    refuse_handle(handle, kind);
  return std::get<Kind>(found->second);
}

Buffer HandleTable::buffer(const client::Ref& ref) const {
  const auto& whole = find<Buffer>(ref.handle, "buffer");
  return ref.offset == 0 && ref.bytes == whole.size() ? whole : whole.slice(ref.offset, ref.bytes);
}

Kernel HandleTable::kernel(std::uint64_t handle, std::uint64_t entry) const {
  const std::lock_guard lock(kernels_mutex_);
  const auto found = kernels_.find(handle);
  if (found == kernels_.end()) refuse_handle(handle, "module");
  if (entry >= found->second.size())
    raise(Errc::not_found, "module {} has no entry {}; they count from 0", handle, entry);
  return found->second[entry];
}

Plan HandleTable::plan(std::uint64_t handle) const { return find<HeldPlan>(handle, "plan").plan; }

void HandleTable::check_room(std::uint64_t count) const {
  if (const std::uint64_t held = held_.size() + planned_calls_;
      held + count > limits_.client_handles)
    raise(Errc::resource_limit,
          "this client holds {} buffers, views, profiles and recorded calls and asks for {} more, "
          "and "
          "limits.client_handles is {}; drop some",
          held, count, limits_.client_handles);
}

const Buffer& HandleTable::allocate(std::uint64_t handle, const Device& device, std::uint64_t bytes,
                                    const AllocateOptions& options, const AccountPtr& account) {
  check_room();
  const auto fits = [&] { return bytes <= limits_.client_memory_bytes - account->memory_bytes; };
  if (!fits() && bytes <= limits_.client_memory_bytes) node_.hosting->finish_started();
  if (!fits())
    raise(Errc::out_of_memory,
          "this client has {} bytes{} and asks for {} more, and limits.client_memory_bytes is {}; "
          "drop buffers, or ask for less",
          account->memory_bytes.load(), account->kept_buffers > 0 ? ", with its kept buffers," : "",
          bytes, limits_.client_memory_bytes);
  account->memory_bytes += bytes;
  std::shared_ptr<const void> charge(
      this, [account, bytes](const void*) { account->memory_bytes -= bytes; });
  return add(handle, Handles::buffer(node_.hosting->allocate_zeroed(device.index(), bytes, options,
                                                                    std::move(charge)),
                                     bytes));
}

void HandleTable::check_pieces(std::uint64_t pieces) const {
  if (pieces > limits_.client_view_pieces - view_pieces_)
    raise(
        Errc::resource_limit,
        "this client's views would list {} pieces, and limits.client_view_pieces is {}; drop some",
        view_pieces_ + pieces, limits_.client_view_pieces);
}

std::uint64_t HandleTable::expose(const Buffer& buffer, const std::function<Exposure()>& make) {
  const std::uint64_t pieces = listed_pieces(buffer);
  check_pieces(pieces);
  const Exposure exposure = make();
  exposures_[Handles::id(exposure)] = {exposure, pieces};
  view_pieces_ += pieces;
  return Handles::id(exposure);
}

void HandleTable::forget_exposure(std::uint64_t id) {
  const auto found = exposures_.find(id);
  if (found == exposures_.end()) return;
  view_pieces_ -= found->second.second;
  exposures_.erase(found);
}

void HandleTable::subscribe(std::uint64_t number, std::function<void(const PeerInfo&)> tell) {
  unsubscribe(number);
  if (subscriptions_.size() == max_subscriptions)
    raise(Errc::resource_limit, "this client has {} callbacks for peers; cancel some",
          max_subscriptions);
  subscriptions_[number] = node_.runtime.on_peer(std::move(tell));
}

void HandleTable::unsubscribe(std::uint64_t number) {
  const auto found = subscriptions_.find(number);
  if (found == subscriptions_.end()) return;
  found->second.cancel();
  subscriptions_.erase(found);
}

const Buffer& HandleTable::add(std::uint64_t handle, Buffer buffer) {
  check_room();
  const std::uint64_t pieces = listed_pieces(buffer);
  check_pieces(pieces);
  view_pieces_ += pieces;
  ++handle_count;
  return std::get<Buffer>(held_[handle] = std::move(buffer));
}

std::uint64_t HandleTable::pieces_of(const detail::Call& call) {
  const auto count = [](const Selection& view) -> std::uint64_t {
    if (!view.pattern) return 0;
    return view.pattern->is_table() ? view.pattern->places.size()
                                    : std::min(view.runs(), detail::Call::max_fused_pieces);
  };
  const auto* const access = std::get_if<detail::Call::Access>(&call.kind);
  std::uint64_t pieces = access != nullptr ? count(access->remote.bytes) : 0;
  for (const detail::HeldView& view : call.views) pieces += count(view.view().selection());
  return pieces;
}

void HandleTable::add(std::uint64_t handle, Plan plan) {
  const std::vector<detail::Call>& calls = Handles::planned(plan).calls;
  HeldPlan held{std::move(plan), calls.size()};
  boost::unordered_flat_set<const detail::Program*> modules;
  for (const detail::Call& call : calls) {
    held.pieces += pieces_of(call);
    if (const auto* const launch = std::get_if<detail::Call::Launch>(&call.kind))
      modules.insert(launch->program.get());
  }
  reserve_kernels(held.modules = modules.size());
  view_pieces_ += held.pieces;
  planned_calls_ += held.calls;
  handle_count += held.calls + 1;
  held_[handle] = std::move(held);
}

void HandleTable::start_profile(std::uint64_t handle, const Device& device,
                                detail::Tenant* tenant) {
  check_room();
  if (open_profiles_.size() == max_open_profiles)
    raise(Errc::resource_limit,
          "this client has {} open profiles, its share of the 256 that a device allows; end some",
          max_open_profiles);
  Profile profile = Handles::start_profile(device, tenant);
  held_[handle] = std::move(profile);
  open_profiles_.insert(handle);
  ++handle_count;
}

Future<std::chrono::nanoseconds> HandleTable::end_profile(std::uint64_t handle) {
  open_profiles_.erase(handle);
  return find<Profile>(handle, "profile").end();
}

void HandleTable::reserve_kernels(std::uint64_t count) {
  if (count > limits_.client_kernels - kernel_count)
    raise(Errc::resource_limit,
          "this client has {} kernels and asks for {} more, and limits.client_kernels is {}; drop "
          "some",
          kernel_count.load(), count, limits_.client_kernels);
  kernel_count += count;
}

void HandleTable::add(std::uint64_t handle, Kernels kernels) {
  const std::lock_guard lock(kernels_mutex_);
  kernels_[handle] = std::move(kernels);
}

void HandleTable::release(std::uint64_t handle) {
  if (const auto found = held_.find(handle); found != held_.end()) {
    if (const Buffer* const buffer = std::get_if<Buffer>(&found->second))
      view_pieces_ -= listed_pieces(*buffer);
    if (const HeldPlan* const plan = std::get_if<HeldPlan>(&found->second)) {
      release_kernels(plan->modules);
      view_pieces_ -= plan->pieces;
      planned_calls_ -= plan->calls;
      handle_count -= plan->calls;
    }
    held_.erase(found);
    open_profiles_.erase(handle);
    --handle_count;
    return;
  }
  Kernels dropped;  // After the lock.
  const std::lock_guard lock(kernels_mutex_);
  const auto found = kernels_.find(handle);
  if (found == kernels_.end()) refuse_handle(handle, "handle");
  dropped.swap(found->second);
  kernels_.erase(found);
  release_kernels(dropped.size());
}

void HandleTable::release_all() {
  for (const auto& [id, each] : std::exchange(exposures_, {})) each.first.withdraw();
  for (const auto& [number, each] : std::exchange(subscriptions_, {})) each.cancel();
  held_ = {};
  handle_count = 0;
  std::unique_lock lock(kernels_mutex_);
  const auto dropped = std::exchange(kernels_, {});
  lock.unlock();
}

}  // namespace peerlane::node
