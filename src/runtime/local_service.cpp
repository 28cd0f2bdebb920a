#include "runtime/local_service.hpp"

#include <algorithm>
#include <bit>
#include <future>
#include <mutex>
#include <utility>

#include "backend/open.hpp"
#include "base/log.hpp"
#include "jit/tensor_map_check.hpp"
#include "runtime/capture_calls.hpp"
#include "runtime/launch_calls.hpp"
#include "runtime/local_plan.hpp"
#include "runtime/one_sided_calls.hpp"
#include "runtime/pending.hpp"
#include "runtime/rank_calls.hpp"
#include "runtime/status_report.hpp"
#include "runtime/stream_waits.hpp"
#include "runtime/timeline.hpp"
#include "runtime/transfers.hpp"

namespace peerlane::runtime {
namespace {

using detail::Completion;
using detail::View;

std::uint64_t space_of(const Tenant* tenant) { return tenant != nullptr ? tenant->space : 0; }

/// Loads the copy kernels now, because a load waits for running kernels.
std::vector<device::Site> equip(const std::vector<std::shared_ptr<backend::Context>>& contexts,
                                jit::Compiler& compiler, std::uint64_t copy_sms) {
  std::vector<device::Site> sites;
  std::map<std::string, backend::Image> images;
  for (const auto& context : contexts) {
    const auto same = std::ranges::find(sites, context, &device::Site::context);
    if (same != sites.end()) {
      sites.push_back(*same);
      continue;
    }
    device::Site& site = sites.emplace_back(device::Site{context, {}});
    if (context->is_host()) continue;
    const Failure failure = attempt([&] {
      if (copy_sms == 0) return;
      backend::Image& image = images[context->info().architecture];
      if (image.code.empty()) image = compiler.compile(kernels::CopyKernels::unit(), *context);
      site.kernels = std::make_shared<const kernels::CopyKernels>(*context, image, copy_sms);
    });
    if (failure)
      log::info(fmt::format("{} makes all copies through the driver: {}", context->info().name,
                            failure->what()));
    site.steps = std::make_shared<device::Steps>(context, site.kernels);
  }
  return sites;
}

class LocalService final : public Hosting, public std::enable_shared_from_this<LocalService> {
 public:
  LocalService(const std::vector<std::shared_ptr<backend::Context>>& contexts,
               const RuntimeOptions& options)
      : alignment_(options.alignment),
        view_pieces_(options.limits.view_pieces),
        max_conflicts_(options.limits.pending_conflicts),
        exports_(transfer::Transports::exports(options)),
        kept_(options.limits.kept_buffers),
        compiler_(options.cache_dir ? *options.cache_dir : jit::DiskCache::default_directory(),
                  options.limits.kernel_cache_bytes, options.log_compiles),
        programs_(compiler_, contexts.size()),
        sites_(equip(contexts, compiler_, options.limits.copy_sms)),
        peers_(options, sites_, callback_thread_),
        scheduler_(options.limits, store_, callback_thread_),
        transfers_(scheduler_, store_, peers_, transfer::RouteTable(sites_, exports_),
                   options.limits),
        one_sided_(scheduler_, store_, peers_, transfers_, devices_, options.limits, exports_),
        timeline_(scheduler_, devices_, options.name) {
    for (const device::Site& site : sites_) {
      const device::DeviceServer::Options server{devices_.size(),
                                                 scheduler::Lanes::count(sites_.size()),
                                                 options.limits, alignment_, exports_};
      scheduler_.add(
          *devices_.emplace_back(std::make_unique<LocalDevice>(site, server, scheduler_)));
    }
    timeline_.start_if_asked();
    peers_.answer_status_by([this] { return status(); });
    peers_.listen(options.listen.empty() ? std::vector<std::string>()
                                         : std::vector{options.listen});
  }

  [[nodiscard]] std::size_t device_count() const override { return devices_.size(); }
  [[nodiscard]] DeviceInfo info(std::size_t device) const override {
    return devices_[device]->context->info();
  }
  [[nodiscard]] RouteInfo route(std::size_t from, std::size_t to) const override {
    const transfer::RouteChoice choice = transfers_.routes().choose(from, to);
    return {choice.route, choice.reason};
  }

  [[nodiscard]] Alignment alignment() const override { return alignment_; }
  [[nodiscard]] std::uint64_t piece_limit() const override { return view_pieces_; }
  MemoryUsage memory_usage(std::size_t device) override {
    return {devices_[device]->server.pool.usage(), devices_[device]->server.pinned->usage()};
  }
  void trim(std::size_t device) override {
    CapturedGraphs::trim();
    scheduler_.finish_started();
    devices_[device]->server.trim();
    devices_[device]->stager.trim();
    peers_.trim();
  }

  std::shared_ptr<detail::Memory> allocate(std::size_t index, std::uint64_t bytes,
                                           const AllocateOptions& options) override {
    return allocate_owned(index, bytes, options, {});
  }

  std::shared_ptr<detail::Memory> allocate_zeroed(std::size_t index, std::uint64_t bytes,
                                                  const AllocateOptions& options,
                                                  std::shared_ptr<const void> owner) override {
    std::shared_ptr<detail::Memory> memory =
        allocate_owned(index, bytes, options, std::move(owner));
    if (const Failure fault = devices_[index]->zeroer.zero(memory->extent, memory->in_place)) {
      scheduler_.lost(*devices_[index]->context, fault);
      raise(fault);
    }
    return memory;
  }

  std::shared_ptr<detail::Memory> wrap(std::size_t index, Extent extent,
                                       std::shared_ptr<const void> owner, bool may_lend) override {
    LocalDevice& device = *devices_[index];
    scheduler_.check_usable(device);
    auto region = std::make_unique<Region>();
    region->extent = extent;
    region->is_applications = true;
    // The driver would take a pool's VMM memory for the application's, which peers cannot reach.
    if (!extent.empty() && device.server.registry->find(extent).id == 0) {
      auto [reach, sharing, segment] = device.context->inspect(extent);
      region->reach = reach;
      if (sharing == backend::Sharing::ipc_handle && exports_ && may_lend && owner)
        region->allocation = device.context->share(extent, sharing);
      if (!may_lend) region->allocation = std::move(segment);  // It lasts for one call.
      if (sharing == backend::Sharing::descriptors || region->allocation) region->sharing = sharing;
    }
    region->owner = std::move(owner);
    scheduler_.add_wrapped(device, *region);
    return std::make_shared<LocalMemory>(shared_from_this(), scheduler_, device, *region.release());
  }

  void clear_failure(View view) override {
    scheduler_.clear_failure(memory_of(view).state, area_of(view, view_pieces_));
  }

  void keep(std::string_view name, detail::Kept buffer, Tenant* tenant) override {
    kept_.keep(name, std::move(buffer), tenant);
  }
  detail::Kept open(std::string_view name) override { return kept_.open(name); }
  void drop(std::string_view name) override { kept_.drop(name); }
  std::vector<KeptInfo> kept_buffers() override { return kept_.list(); }

  std::shared_ptr<detail::Program> compile(std::size_t index, const KernelSource& source,
                                           const std::vector<std::string>& entries) override {
    return compile_unit(index, {source, entries});
  }

  std::shared_ptr<detail::Program> compile_unit(std::size_t index, backend::Unit unit) override {
    scheduler_.check_usable(*devices_[index]);
    return load_around(index, programs_.find_or_add(std::move(unit), *devices_[index]->context));
  }

  std::shared_ptr<detail::Program> load(std::size_t index, const KernelImage& image,
                                        const std::vector<std::string>& entries) override {
    return load_around(
        index, std::make_shared<jit::Program>(jit::Origin::image(image, entries), devices_.size()));
  }

  std::shared_ptr<detail::Program> adopt(std::size_t index, CUfunc_st* function, CUkern_st* kernel,
                                         std::shared_ptr<const void> owner) override {
    jit::Origin origin =
        jit::Origin::native({function, kernel}, *devices_[index]->context, std::move(owner));
    return load_around(index, std::make_shared<jit::Program>(std::move(origin), devices_.size()));
  }

  Completion* write(std::size_t device, std::span<const detail::Written> parts,
                    Stream stream) override {
    for (const auto& part : parts) captures_.check_eager(part.to, Side::receive, stream);
    return memory_.write(*devices_[device], parts, stream);
  }

  Completion* read(std::size_t device, std::span<const View> parts, Stream stream) override {
    for (const View& part : parts) captures_.check_eager(part, Side::send, stream);
    return memory_.read(*devices_[device], parts, stream);
  }

  Completion* read_into(View from, std::byte* to, Stream stream) override {
    captures_.check_eager(from, Side::send, stream);
    return memory_.read_into(from, to, stream);
  }

  Completion* fill(View to, std::span<const std::byte> pattern, Stream stream,
                   Tenant* tenant) override {
    return captures_.fill(to, pattern, stream,
                          [&] { return memory_.fill(to, pattern, stream, tenant); });
  }

  Completion* launch(std::size_t device, const detail::LaunchRequest& request,
                     Tenant* tenant) override {
    LocalDevice& on = *devices_[device];
    return captures_.launch(on, request, [&] { return launches_.launch(on, request, tenant); });
  }

  TensorMap::Encoded tensor_map(View buffer, const TensorMapSpec& spec) override {
    const DeviceState& device = memory_of(buffer).state;
    scheduler_.check_usable(device);
    return device.context->encode(
        buffer.extent.begin, jit::check_tensor_map(spec, buffer.extent, device.context->info()));
  }

  std::shared_ptr<detail::Stopwatch> start_profile(std::size_t device, Tenant* tenant) override {
    scheduler_.check_usable(*devices_[device]);
    return launches_.start_profile(shared_from_this(), *devices_[device], tenant);
  }

  Completion* end_profile(detail::Stopwatch& stopwatch) override {
    return launches_.end_profile(stopwatch);
  }

  Completion* transfer(Side side, std::uint64_t id, View view, const TransferOptions& options,
                       Tenant* tenant) override {
    return captures_.transfer(side, id, view, options,
                              [&] { return transfers_.transfer(side, id, view, options, tenant); });
  }

  Completion* copy(View from, View to, const TransferOptions& options, Tenant* tenant) override {
    return captures_.copy(from, to, options,
                          [&] { return transfers_.copy(from, to, options, tenant); });
  }

  std::shared_ptr<detail::Planned> plan(std::vector<detail::Call> calls) override {
    return make_plan(shared_from_this(), plans_, std::move(calls));
  }

  Completion* message(Side side, std::uint64_t id, std::span<const std::byte> bytes,
                      const MessageOptions& options, Tenant* tenant) override {
    return transfers_.message(*devices_.front(), side, id, bytes, options, tenant);
  }
  void put_back(std::uint64_t id, const Message& message, Tenant* tenant) override {
    peers_.put_back(id, message, space_of(tenant));
  }
  [[nodiscard]] std::string address() const override { return peers_.address(); }
  void add_peer(std::string_view name, std::string_view address) override {
    peers_.add(name, address);
  }
  void remove_peer(std::string_view name) override { peers_.remove(name); }
  std::uint64_t on_peer(std::function<void(const PeerInfo&)> callback) override {
    return peers_.subscribe(std::move(callback));
  }
  void unsubscribe(std::uint64_t subscription) override {
    peers_.watchers().unsubscribe(subscription);
  }

  std::uint64_t expose(std::string_view name, View view, const ExposeOptions& options,
                       Tenant* tenant) override {
    return one_sided_.expose(name, view, options, tenant);
  }
  Completion* withdraw(std::uint64_t exposure, Tenant* tenant) override {
    return one_sided_.withdraw(exposure, tenant);
  }
  Completion* look_up(std::string_view peer, std::string_view name, Timeout timeout,
                      Tenant* tenant) override {
    return one_sided_.look_up(peer, name, timeout, tenant);
  }
  Completion* access(Side side, View own, detail::RemoteView remote, const Manifest* /*theirs*/,
                     const AccessOptions& options, Tenant* tenant) override {
    captures_.check_eager(own, side, options.stream);
    return one_sided_.access(side, own, std::move(remote), options, tenant);
  }

  Completion* observe(View view, Stream stream) override { return memory_.observe(view, stream); }

  bool wait_on(Completion& completion, Stream stream, Time deadline) override {
    if (auto* const captured = CapturedOperation::of(completion))
      return CaptureCalls::wait_on(*captured, stream), true;
    auto& operation = static_cast<Operation&>(completion);
    if (operation.is_group) {
      const auto wait = [&](Operation& member) {
        return member.is_group ? (member.rethrow(), true) : wait_on(member, stream, deadline);
      };
      return for_each_member(plans_, operation, wait);
    }
    backend::Context& context = *operation.device.context;
    if (const Failure refusal = attempt([&] { context.check(stream); })) {
      if (operation.settled()) operation.rethrow();
      raise(refusal->code(), "wait_on: {}", refusal->what());
    }
    const std::optional<backend::FencePtr> fence = scheduler_.fence_of(operation, deadline);
    if (fence && *fence) context.order(stream, **fence);
    return fence.has_value();
  }

  bool enqueue_wait(Completion& completion, Stream stream, Time deadline,
                    const std::function<void(const Failure&)>& before_release) override {
    if (auto* const captured = CapturedOperation::of(completion))
      return CaptureCalls::enqueue_wait(*captured, stream, before_release), true;
    return for_each_member(plans_, completion, [&](Operation& operation) {
      return stream_waits_.enqueue(operation, stream, deadline, before_release);
    });
  }

  bool cancel(Completion& completion) override {
    bool has_stopped = false;
    for_each_half(plans_, completion,
                  [&](TransferOperation& half) { has_stopped |= transfers_.cancel(half); });
    return has_stopped;
  }
  void dispose(Completion* completion) noexcept override {
    auto* const operation = static_cast<Operation*>(completion);
    scheduler::OperationStore::prefetch(operation);
    store_.destroy({&operation, 1});
  }

  void sync(std::size_t device) override {
    scheduler_.sync(*devices_[device]);
    captures_.graphs.sync(*devices_[device]);
  }
  void forget(std::uint64_t id, std::string_view peer, Tenant* tenant) override {
    transfers_.forget(id, peer, space_of(tenant));
  }
  bool end_space(std::uint64_t space, bool keep_messages) override {
    return transfers_.end_space(space, keep_messages);
  }
  std::vector<Pending> pending() override {
    auto all = list_pending(Scheduler::Section(scheduler_).journals(), ~std::size_t{0});
    std::vector<Pending> list(std::move_iterator(all.begin()), std::move_iterator(all.end()));
    captures_.graphs.list_parked(list);
    return list;
  }
  std::string status() override {
    return status_report(*this, scheduler_, captures_.graphs, peers_.name(), opened_);
  }
  std::string start_trace(std::string_view path) override { return timeline_.start(path); }
  void stop_trace() override {
    if (const Failure failure = timeline_.stop()) raise(failure);
  }
  Stats stats() override {
    Stats stats = scheduler_.stats();
    transfers_.add_to(stats);
    {
      const Scheduler::Section section(scheduler_);
      stats.direct_bytes += plans_.fused_bytes;
    }
    stats.compiles = compiler_.compiles();
    stats.cache_hits = compiler_.cache_hits();
    for (const auto& device : devices_)
      stats.view_uploads += device->server.copier.tables().uploads();
    return stats;
  }

  std::vector<std::string> listen(const std::vector<std::string>& addresses,
                                  transfer::ClientHandler clients) override {
    return peers_.listen(addresses, std::move(clients));
  }
  std::vector<PeerInfo> peers() override { return peers_.list(); }
  std::vector<transfer::WaitingMessages> waiting_messages() override {
    return peers_.waiting_messages();
  }
  [[nodiscard]] std::uint64_t refused_logins() const override { return peers_.refused_logins(); }
  void on_device_lost(std::function<void(const Failure&)> tell) override {
    scheduler_.on_device_lost(std::move(tell));
  }
  void finish_started() override {
    scheduler_.finish_started();
    const auto reached = std::make_shared<std::promise<void>>();
    callback_thread_.post([reached] { reached->set_value(); });
    reached->get_future().wait();
  }
  Completion* write_from(std::size_t device, std::span<const View> parts, const ByteSource& source,
                         Tenant* tenant) override {
    return memory_.write_from(*devices_[device], parts, source, tenant);
  }
  Completion* read_streaming(std::size_t device, std::span<const View> parts,
                             std::function<void(StreamingRead&)> opened, Tenant* tenant) override {
    return memory_.read_streaming(*devices_[device], parts, std::move(opened), tenant);
  }
  void abandon(Completion& completion, const Failure& cause, bool even_paired) override {
    for_each_half(plans_, completion,
                  [&](TransferOperation& half) { transfers_.abandon(half, cause, even_paired); });
  }
  void drain(const Failure& cause) override {
    Scheduler::Section(scheduler_).admission().drain(cause);
  }
  void dismiss(Tenant& /*tenant*/) override { scheduler_.idle(); }  // It is told under that lock.
  RankCalls& ranks() override { return ranks_; }

  void close() override {
    std::call_once(closed_, [&] {
      kept_.close();
      captures_.graphs.close();
      transfers_.close();
      one_sided_.close();
      timeline_.stop();
      for (const auto& device : devices_) device->server.stop();
      peers_.close();
      peers_.trim();
      for (const auto& device : devices_) {
        device->stager.trim();
        device->server.trim();
      }
    });
    callback_thread_.stop();
  }

 private:
  std::shared_ptr<detail::Memory> allocate_owned(std::size_t index, std::uint64_t bytes,
                                                 const AllocateOptions& options,
                                                 std::shared_ptr<const void> owner) {
    LocalDevice& device = *devices_[index];
    scheduler_.check_usable(device);
    auto region = allocate_region(devices_, peers_, scheduler_, device, bytes, options);
    region->owner = std::move(owner);
    return std::make_shared<LocalMemory>(shared_from_this(), scheduler_, device, *region.release());
  }

  /// Loads on a device and on those like it, or on all if it `loads_eagerly`: a load waits for
  /// running kernels, which is better here than in a launch. One that fails on the others is tried
  /// again by the launch that needs it.
  std::shared_ptr<detail::Program> load_around(std::size_t index,
                                               std::shared_ptr<jit::Program> program) {
    LocalDevice& device = *devices_[index];
    scheduler_.check_usable(device);
    device.server.launcher.load(*program);
    for (const auto& other : devices_) {
      if (!program->loads_eagerly() &&
          other->context->info().architecture != device.context->info().architecture)
        continue;
      attempt([&] { other->server.launcher.load(*program); });
    }
    return std::make_shared<LocalProgram>(shared_from_this(), std::move(program));
  }

  const Alignment alignment_;
  const std::uint64_t view_pieces_;
  const std::uint64_t max_conflicts_;
  const bool exports_;
  scheduler::OperationStore store_;  ///< It outlasts the steps, whose moves hold parts.
  KeptBuffers kept_;
  jit::Compiler compiler_;
  jit::Programs programs_;
  const std::vector<device::Site> sites_;
  Worker callback_thread_{"pl-callbacks"};
  transfer::Peers peers_;
  Devices devices_;
  Scheduler scheduler_;
  Transfers transfers_;
  OneSidedCalls one_sided_;
  StreamWaits stream_waits_{scheduler_, peers_, devices_};
  MemoryCalls memory_{scheduler_, store_, view_pieces_};
  LaunchCalls launches_{scheduler_, store_, memory_, view_pieces_};
  CaptureCalls captures_{[this] { return shared_from_this(); },
                         scheduler_,
                         store_,
                         transfers_.coordinator(),
                         peers_,
                         devices_,
                         callback_thread_,
                         view_pieces_};
  PlanContext plans_{scheduler_, store_,           transfers_,   peers_,
                     devices_,   captures_.graphs, view_pieces_, max_conflicts_};
  RankCalls ranks_{peers_, transfers_, captures_.graphs};
  Timeline timeline_;
  const Time opened_ = Clock::now();
  std::once_flag closed_;
};

void check(const RuntimeOptions& options) {
  constexpr std::size_t max_devices = 256;
  if (options.devices.empty() || options.devices.size() > max_devices) {
    raise(Errc::invalid_argument,
          "{} devices were named; name 1 to {}, as in {{.devices = {{\"cuda:0\", \"host\"}}}}",
          options.devices.size(), max_devices);
  }
  if (options.limits.pending_operations == 0 || options.limits.failed_turns == 0) {
    raise(Errc::invalid_argument,
          "limits.pending_operations and limits.failed_turns must be at least 1");
  }
  for (const std::uint64_t alignment : {options.alignment.device, options.alignment.pinned}) {
    if (std::has_single_bit(alignment) && alignment >= 16 && alignment <= 4096) continue;
    raise(Errc::invalid_argument, "an alignment is {}; give a power of two from 16 to 4096",
          alignment);
  }
  if (options.limits.staging_bytes < transfer::Stager::min_bytes) {
    raise(Errc::invalid_argument, "limits.staging_bytes is {}, and must be at least {}",
          options.limits.staging_bytes, transfer::Stager::min_bytes);
  }
}

}  // namespace

std::shared_ptr<Hosting> open_local(const RuntimeOptions& options) {
  check(options);
  return std::shared_ptr<LocalService>(new LocalService(backend::open(options.devices), options),
                                       [](LocalService* service) {
                                         if (!service->forked()) delete service;
                                       });
}

}  // namespace peerlane::runtime
