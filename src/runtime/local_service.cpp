#include "runtime/local_service.hpp"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#include "backend/open.hpp"
#include "base/log.hpp"
#include "jit/launch_check.hpp"
#include "runtime/scheduler.hpp"

namespace peerlane::runtime {
namespace {

using detail::Completion;
using detail::View;

struct LocalMemory final : detail::Memory {
  LocalMemory(std::shared_ptr<detail::Service> owner, Scheduler& by, DeviceState& on, Region& bytes)
      : Memory(std::move(owner), on.index, bytes.extent.begin),
        scheduler(by),
        state(on),
        region(bytes) {}
  ~LocalMemory() override {
    if (!service->forked()) scheduler.drop(state, region);
  }

  Scheduler& scheduler;
  DeviceState& state;
  Region& region;
};

struct LocalProgram final : detail::Program {
  LocalProgram(std::shared_ptr<detail::Service> owner, std::shared_ptr<jit::Program> kernels)
      : Program(std::move(owner)), program(std::move(kernels)) {}
  ~LocalProgram() override {
    if (service->forked()) abandon(program);
  }

  std::shared_ptr<jit::Program> program;
};

const LocalMemory& memory_of(View view) { return static_cast<const LocalMemory&>(*view.memory); }

/// Runs a step of a call that returns a future: misuse is thrown, and all else goes to the future.
template <class Step>
void prepare(Scheduler::Preparation& preparation, Step step) {
  Failure failure = attempt(step);
  if (!failure) return;
  const Errc code = failure->code();
  if (code == Errc::invalid_argument || code == Errc::compile_failed || code == Errc::not_found) {
    raise(failure);
  }
  preparation.failure = std::move(failure);
}

void check_peer(std::string_view peer) {
  if (peer.empty()) return;
  raise(Errc::not_found, "this runtime has no peer {}; leave the peer empty to mean this runtime",
        quote(peer));
}

class LocalService final : public detail::Service,
                           public std::enable_shared_from_this<LocalService> {
 public:
  LocalService(const std::vector<std::shared_ptr<backend::Context>>& contexts,
               const RuntimeOptions& options)
      : compiler_(options.cache_dir ? *options.cache_dir : jit::DiskCache::default_directory(),
                  options.limits.kernel_cache_bytes, options.log_compiles),
        programs_(compiler_, contexts.size()),
        scheduler_(devices_, transfer::RouteTable(contexts), options.limits, store_,
                   callback_thread_) {
    for (const auto& context : contexts) {
      devices_.push_back(std::make_unique<DeviceState>(devices_.size(), contexts.size(), context,
                                                       options.limits, scheduler_));
    }
    // Now, because a load waits for running kernels.
    jit::Program small_copy(jit::Origin::source(kernels::SmallCopy::unit(), compiler_),
                            devices_.size());
    for (const auto& device : devices_) {
      if (device->context->is_host()) continue;
      const Failure failure = attempt(
          [&] { device->small_copy = small_copy.on(device->index, device->loader)->function; });
      if (failure)
        log::info(fmt::format("{} makes all copies through the driver: {}", device->label,
                              failure->what()));
    }
  }

  [[nodiscard]] std::size_t device_count() const override { return devices_.size(); }
  [[nodiscard]] DeviceInfo info(std::size_t device) const override {
    return devices_[device]->context->info();
  }
  [[nodiscard]] RouteInfo route(std::size_t from, std::size_t to) const override {
    const transfer::Choice choice = scheduler_.routes().choose(from, to, true);
    return {choice.route, choice.reason};
  }

  std::shared_ptr<detail::Memory> allocate(std::size_t index, std::uint64_t bytes) override {
    DeviceState& device = *devices_[index];
    scheduler_.check_usable(device);
    auto region = std::make_unique<Region>();
    if (bytes > 0) {
      const Address start = allocate_block(device, bytes);
      region->extent = {start, start + bytes};
      region->pooled = true;
    }
    return std::make_shared<LocalMemory>(shared_from_this(), scheduler_, device, *region.release());
  }

  std::shared_ptr<detail::Memory> wrap(std::size_t index, Extent extent,
                                       std::shared_ptr<const void> owner) override {
    DeviceState& device = *devices_[index];
    scheduler_.check_usable(device);
    auto region = std::make_unique<Region>();
    region->extent = extent;
    if (!extent.empty()) region->reach = device.context->inspect(extent);
    region->owner = std::move(owner);
    scheduler_.add_wrapped(device, *region);
    return std::make_shared<LocalMemory>(shared_from_this(), scheduler_, device, *region.release());
  }

  void clear_failure(View view) override {
    scheduler_.clear_failure(memory_of(view).state, view.extent);
  }

  std::shared_ptr<detail::Program> compile(std::size_t index, const KernelSource& source,
                                           const std::vector<std::string>& entries) override {
    scheduler_.check_usable(*devices_[index]);
    return load_around(index, programs_.find_or_add({source, entries}, *devices_[index]->context));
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

  Completion* write(View to, std::span<const std::byte> bytes, Stream stream) override {
    return copy_with_host(Work::upload, to, stream, [&](HostCopyOperation& operation) {
      std::copy(bytes.begin(), bytes.end(), operation.block.get());
      operation.taken_bytes = bytes.size();
    });
  }

  Completion* read(View from, Stream stream) override {
    return copy_with_host(Work::download, from, stream, [](HostCopyOperation&) {});
  }

  Completion* fill(View to, std::span<const std::byte> pattern, Stream stream) override {
    std::uint64_t repeated = 0;
    for (std::size_t at = 0; at < sizeof repeated; at += pattern.size()) {
      std::memcpy(reinterpret_cast<std::byte*>(&repeated) + at, pattern.data(), pattern.size());
    }
    const LocalMemory& memory = memory_of(to);
    auto operation = store_.make<FillOperation>(memory.state, to.extent, repeated);
    operation->touch(memory.region, to.extent, false, true);
    return scheduler_.submit(std::move(operation), gate_on(memory.state, stream));
  }

  Completion* launch(std::size_t index, detail::Program& program, std::size_t entry,
                     const Shape& shape, std::span<const detail::Operand> operands) override {
    DeviceState& device = *devices_[index];
    auto operation = store_.make<LaunchOperation>(device);
    Scheduler::Preparation preparation = gate_on(device, shape.stream);
    prepare(preparation, [&] {
      operation->kernel =
          static_cast<LocalProgram&>(program).program->on(index, device.loader, entry);
      const backend::Function& function = *operation->kernel->function;
      operation->geometry = jit::check_shape(shape, device.context->info(), function);
      operation->arguments.resize(jit::packed_size(function));
      jit::pack_arguments(operands, function, operation->arguments.data());
    });
    if (shape.grid.x != 0 && shape.grid.y != 0 && shape.grid.z != 0) {
      for (const detail::Operand& operand : operands) {
        if (operand.touched.memory == nullptr) continue;
        operation->touch(memory_of(operand.touched).region, operand.touched.extent, operand.reads,
                         operand.writes);
      }
    }
    return scheduler_.submit(std::move(operation), std::move(preparation));
  }

  Completion* transfer(Side side, std::uint64_t id, View view,
                       const TransferOptions& options) override {
    check_peer(options.peer);
    return scheduler_.submit_half(make_half(side, id, view, options),
                                  gate_on(memory_of(view).state, options.stream));
  }

  Completion* copy(View from, View to, const TransferOptions& options) override {
    check_peer(options.peer);
    DeviceState& source = memory_of(from).state;
    DeviceState& gated = source.context->is_host() ? memory_of(to).state : source;
    return scheduler_.submit_pair(make_half(Side::send, 0, from, options),
                                  make_half(Side::receive, 0, to, options),
                                  gate_on(gated, options.stream));
  }

  void wait_on(Completion& completion, Stream stream) override {
    auto& operation = static_cast<Operation&>(completion);
    backend::Context& context = *operation.device.context;
    if (const Failure refusal = attempt([&] { context.check(stream); })) {
      if (operation.settled()) operation.rethrow();
      raise(refusal->code(), "wait_on: {}", refusal->what());
    }
    if (const backend::FencePtr fence = scheduler_.fence_of(operation))
      context.order(stream, *fence);
  }

  bool cancel(Completion& half) override {
    return scheduler_.cancel(static_cast<TransferOperation&>(half));
  }
  void dispose(Completion* completion) noexcept override {
    auto* const operation = static_cast<Operation*>(completion);
    OperationStore::prefetch(operation);
    store_.destroy({&operation, 1});
  }

  void sync(std::size_t device) override { scheduler_.sync(*devices_[device]); }
  void forget(std::uint64_t id, std::string_view peer) override {
    check_peer(peer);
    scheduler_.forget(id);
  }
  std::vector<Pending> pending() override { return scheduler_.pending(); }
  Stats stats() override {
    Stats stats = scheduler_.stats();
    stats.compiles = compiler_.compiles();
    stats.cache_hits = compiler_.cache_hits();
    return stats;
  }

  void close() override {
    std::call_once(closed_, [&] {
      scheduler_.close();
      for (const auto& device : devices_) device->server.stop();
      for (const auto& device : devices_) {
        device->stager.free_slots();
        device->pool.trim();
        device->pinned->trim();
        device->loader.unload_dropped();
      }
    });
    callback_thread_.stop();
  }

 private:
  /// Loads on a device and on those like it: a load waits for running kernels, which is better here
  /// than in a launch. One that fails on the others is tried again by the launch that needs it.
  std::shared_ptr<detail::Program> load_around(std::size_t index,
                                               std::shared_ptr<jit::Program> program) {
    DeviceState& device = *devices_[index];
    scheduler_.check_usable(device);
    program->on(index, device.loader);
    for (const auto& other : devices_) {
      if (other->context->info().architecture != device.context->info().architecture) continue;
      attempt([&] { program->on(other->index, other->loader); });
    }
    return std::make_shared<LocalProgram>(shared_from_this(), std::move(program));
  }

  Address allocate_block(DeviceState& device, std::uint64_t bytes) {
    memory::Pool& pool = device.pool;
    Address block = pool.allocate(bytes);
    if (block == 0 && bytes <= pool.limit()) {
      // Running work may be all that keeps dropped buffers alive, and any pool may hold free slabs.
      scheduler_.finish_started();
      block = pool.allocate(bytes);
    }
    if (block == 0 && bytes <= pool.limit()) {
      for (const auto& other : devices_) {
        if (other->context->info().uuid == device.context->info().uuid) other->pool.trim();
      }
      block = pool.allocate(bytes);
    }
    if (block == 0) block = pool.squeeze_in(bytes);
    if (block != 0) return block;
    const memory::Pool::Usage usage = pool.usage();
    raise(
        Errc::out_of_memory,
        "{} has no room for {} bytes: its pool has {} in use and {} reserved, of at most {}; drop "
        "buffers, or ask for less",
        device.label, bytes, usage.in_use, usage.reserved, pool.limit());
  }

  Scheduler::Preparation gate_on(DeviceState& device, Stream stream) {
    Scheduler::Preparation preparation{{nullptr, {&store_}}, {}};
    if (!stream) return preparation;
    prepare(preparation, [&] {
      if (backend::FencePtr fence = device.context->record(stream)) {
        preparation.gate = store_.make<GateOperation>(device, std::move(fence));
      }
    });
    return preparation;
  }

  template <class Fill>
  Completion* copy_with_host(std::uint32_t direction, View view, Stream stream, Fill fill_block) {
    const LocalMemory& memory = memory_of(view);
    auto operation = store_.make<HostCopyOperation>(memory.state, direction, view.extent);
    operation->touch(memory.region, view.extent, direction == Work::download,
                     direction == Work::upload);
    Scheduler::Preparation preparation = gate_on(memory.state, stream);
    prepare(preparation, [&] {
      memory::HostBlock block = memory::allocate_host_block(memory.state.pinned, view.extent.size(),
                                                            [&] { return scheduler_.idle(); });
      operation->block = std::move(block.data);
      operation->staged = !block.pinned;
      if (!block.pinned && !memory.state.outgrew_pinned.test_and_set()) {
        log::warning(fmt::format(
            "a {} does not fit in limits.pinned_pool_bytes, so it and others like it are staged",
            full_name(*operation)));
      }
      fill_block(*operation);
    });
    return scheduler_.submit(std::move(operation), std::move(preparation));
  }

  Draft<TransferOperation> make_half(Side side, std::uint64_t id, View view,
                                     const TransferOptions& options) {
    const LocalMemory& memory = memory_of(view);
    return store_.make<TransferOperation>(memory.state, side, id, memory.region, view.extent,
                                          options);
  }

  jit::Compiler compiler_;
  jit::Programs programs_;
  OperationStore store_;
  Worker callback_thread_{"pl-callbacks"};
  Devices devices_;
  Scheduler scheduler_;
  std::once_flag closed_;
};

void check(const RuntimeOptions& options) {
  constexpr std::size_t most_devices = 256;
  if (options.devices.empty() || options.devices.size() > most_devices) {
    raise(Errc::invalid_argument,
          "{} devices were named; name 1 to {}, as in {{.devices = {{\"cuda:0\", \"host\"}}}}",
          options.devices.size(), most_devices);
  }
  if (options.limits.pending_operations == 0 || options.limits.failed_turns == 0) {
    raise(Errc::invalid_argument,
          "limits.pending_operations and limits.failed_turns must be at least 1");
  }
  if (options.limits.staging_bytes < transfer::Stager::least_bytes) {
    raise(Errc::invalid_argument, "limits.staging_bytes is {}, and must be at least {}",
          options.limits.staging_bytes, transfer::Stager::least_bytes);
  }
}

}  // namespace

std::shared_ptr<detail::Service> open_local(const RuntimeOptions& options) {
  check(options);
  return std::shared_ptr<LocalService>(new LocalService(backend::open(options.devices), options),
                                       [](LocalService* service) {
                                         if (!service->forked()) delete service;
                                       });
}

}  // namespace peerlane::runtime
