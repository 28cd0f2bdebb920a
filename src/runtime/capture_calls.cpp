#include "runtime/capture_calls.hpp"

#include "runtime/launch_calls.hpp"
#include "runtime/transfers.hpp"

namespace peerlane::runtime {
namespace {

using detail::View;

/// Ends once the work that is queued on its bytes has.
struct EagerWorkEnd final : Operation {
  explicit EagerWorkEnd(DeviceState& where) : Operation(where, Work::compute) {
    starts = Start::when_succeeded;
    only_waits = true;
  }
  [[nodiscard]] std::string describe() const override { return "the capture of an operation"; }
  void drive(const device::Done& done) override {
    device.server.post([done] { done({}); });
  }
};

/// A view for a kernel of a graph. Its table is uploaded by each replay: a copy at the capture
/// might lie behind a replay that waits for this very capture's partner.
class KernelView {
 public:
  KernelView(DeviceState& device, View view)
      : context_(device.context.get()),
        bytes_(view.selection()),
        table_(device.server.copier.tables().for_steps(bytes_)) {}

  kernels::Operand operand(backend::Stream& stream) const {
    if (!table_) return {bytes_};
    const Address pinned = address_of(table_->pinned.get());
    const Address on_device = address_of(table_->on_device.get());
    if (on_device == 0) return {bytes_, pinned};
    stream.copy(on_device, {pinned, pinned + table_->bytes}, {context_, nullptr});
    return {bytes_, on_device};
  }

 private:
  const backend::Context* context_;
  Selection bytes_;
  std::shared_ptr<device::StepTable> table_;
};

const kernels::CopyKernels& kernels_of(const DeviceState& device) {
  const device::Copier& copier = device.server.copier;
  if (copier.kernels() == nullptr)
    raise(Errc::unavailable, "a captured copy is a kernel, but {}; call it outside the capture",
          copier.without_kernels());
  return *copier.kernels();
}

transfer::Half half_of(Side side, View view, const TransferOptions& options) {
  transfer::Half half;
  half.is_captured = true;
  half.side = side;
  half.device_index = view.memory->device;
  half.view = view.selection();
  if (view.manifest != nullptr) half.manifest = *view.manifest;
  half.insisted = options.route;
  half.posted = Clock::now();
  return half;
}

/// Returns the operation's graph, once `stream` waits for it.
std::shared_ptr<CapturedGraph> join(CapturedOperation& operation, Stream stream) {
  const auto capture = operation.device.context->capture(stream);
  std::shared_ptr<CapturedGraph> graph = operation.graph.lock();
  if (!capture || !graph || graph->id != capture->id())
    raise(Errc::invalid_argument,
          "only a stream of its own capture can wait for {}; after that, wait for the replay's "
          "stream",
          operation.full_name());
  const std::lock_guard turn(graph->adding);
  graph->join(operation, {*capture, stream});
  if (operation.half != nullptr) graph->look(Clock::now(), operation.half);
  return graph;
}

}  // namespace

CaptureCalls::CaptureCalls(std::function<std::shared_ptr<detail::Service>()> service,
                           Scheduler& scheduler, scheduler::OperationStore& store,
                           transfer::Coordinator& coordinator, transfer::Peers& peers,
                           const Devices& devices, Worker& callback_thread,
                           std::uint64_t view_pieces)
    : graphs(scheduler, store, callback_thread),
      service_(std::move(service)),
      scheduler_(scheduler),
      store_(store),
      coordinator_(coordinator),
      peers_(peers),
      view_pieces_(view_pieces),
      pairs_(scheduler, coordinator, peers, devices) {}

void CaptureCalls::check_eager(const detail::LaunchRequest& request) {
  const Stream stream = request.shape.stream;
  if (request.grid != nullptr) check_eager(*request.grid, Side::send, stream);
  for (const detail::Operand& each : request.operands) {
    if (each.touched.memory != nullptr)
      graphs.check_eager(each.touched, each.reads, each.writes, stream, view_pieces_);
  }
}

void CaptureCalls::await_eager(const Use& use) {
  DeviceState& device = memory_of(use.view).state;
  scheduler_.check_usable(device);
  if (const Scheduler::Section section(scheduler_); device.accesses.empty()) return;
  auto draft = store_.make<EagerWorkEnd>(device);
  touch(*draft, use.view, use.reads, use.writes, view_pieces_);
  Operation* const end =
      scheduler_.submit(std::move(draft), scheduler_.prepare(device, {}, nullptr));
  end->wait();
  const Failure failure = attempt([&] { end->rethrow(); });
  store_.release(end);
  if (failure) raise(failure);
}

Operation* CaptureCalls::add(Draft<CapturedOperation> draft, Stream stream,
                             std::span<const Use> uses, const Post& post) {
  CapturedOperation& operation = *draft;
  const auto capture = operation.device.context->capture(stream);
  if (!capture || !capture->is_of(*operation.device.context))
    raise(Errc::invalid_argument,
          "the stream is being captured, so {} would run on it, and it is not of that device's "
          "context; pass one that is",
          operation.full_name());
  scheduler_.check_usable(operation.device);
  std::vector<View> views;
  for (const Use& use : uses) {
    touch(operation, views.emplace_back(use.view), use.reads, use.writes, view_pieces_);
    await_eager(use);
  }

  const std::shared_ptr<CapturedGraph> graph = graphs.of(*capture, service_());
  const std::lock_guard turn(graph->adding);
  graph->order(operation, {*capture, stream}, post && uses[0].writes);
  std::optional<GraphHalf> half;
  if (post) half = post(*graph, operation);
  // The graph keeps it, even if the driver then refuses its nodes.
  const std::unique_ptr<Operation, std::function<void(Operation*)>> entered(
      draft.release(), [this](Operation* each) { store_.release(each); });
  graph->enter(operation, {*capture, stream}, views, std::move(half));
  if (post) graphs.watch();
  operation.retain();
  return &operation;
}

Operation* CaptureCalls::add_launch(LocalDevice& device, const detail::LaunchRequest& request) {
  if (request.grid != nullptr)
    raise(Errc::invalid_argument,
          "the stream is being captured, and a graph cannot take a grid from a buffer; pass the "
          "largest grid");
  const auto launch = std::make_shared<device::PreparedLaunch>();
  if (device.server.launcher.prepare(*launch, *static_cast<LocalProgram&>(request.program).program,
                                     request.entry, request.shape, false, request.operands))
    raise(Errc::invalid_argument,
          "the stream is being captured, and a replay cannot report the accesses of a checked "
          "argument; launch it unchecked, or outside the capture");
  auto operation = store_.make<CapturedOperation>(device, "launch of " + launch->kernel->entry);
  operation->add_nodes = [launch](backend::Stream& stream) {
    if (!launch->geometry.empty()) stream.launch(launch->plain());
  };
  std::vector<Use> uses;
  for (const detail::Operand& each : request.operands) {
    if (each.touched.memory != nullptr && !launch->geometry.empty())
      uses.push_back({each.touched, each.reads, each.writes});
  }
  return add(std::move(operation), request.shape.stream, uses);
}

Operation* CaptureCalls::add_fill(const View& to, std::span<const std::byte> pattern,
                                  Stream stream) {
  DeviceState& device = memory_of(to).state;
  std::array<std::byte, sizeof(std::uint64_t)> repeated{};
  for (std::size_t i = 0; i < repeated.size(); ++i) repeated[i] = pattern[i % pattern.size()];
  auto operation = store_.make<CapturedOperation>(device, "fill");
  operation->add_nodes = [&kernels = kernels_of(device), target = KernelView(device, to),
                          value = std::bit_cast<std::uint64_t>(repeated),
                          is_empty = to.extent.empty()](backend::Stream& into) {
    if (!is_empty) kernels.fill(into, target.operand(into), value);
  };
  return add(std::move(operation), stream, std::array{Use{to, false, true}});
}

// The copy runs on the stream, so that GPU must reach both ends.
Operation* CaptureCalls::add_copy(const View& from, const View& to,
                                  const TransferOptions& options) {
  Transfers::check_copy(peers_, options);
  DeviceState& sender = memory_of(from).state;
  DeviceState& receiver = memory_of(to).state;
  const bool overlaps = overlap(area_of(from, view_pieces_), area_of(to, view_pieces_));
  if (const Failure refusal = check_pair(half_of(Side::send, from, options),
                                         half_of(Side::receive, to, options), overlaps))
    raise(refusal);

  const auto capture = sender.context->capture(options.stream);
  const bool pulls = capture && !capture->is_of(*sender.context);
  const backend::Reach source = reach_of(from);
  backend::Reach target = reach_of(to);
  if (pulls) target.closed_to = ~0U;
  const transfer::RouteChoice choice =
      coordinator_.routes().choose(sender.index, receiver.index, source, target, Route::direct);
  if (choice.route != Route::direct || choice.pulls != pulls ||
      options.route.value_or(Route::direct) != Route::direct)
    raise(Errc::invalid_argument,
          "the stream is being captured, and its GPU cannot copy directly from {} to {}; capture a "
          "send and a receive instead, each on a stream of its own device",
          sender.label, receiver.label);

  DeviceState& copier = pulls ? receiver : sender;
  auto operation = store_.make<CapturedOperation>(copier, "copy");
  if (from.extent.empty() || (sender.context == receiver.context && from.layout == nullptr &&
                              to.layout == nullptr && !source.is_pinned && !target.is_pinned)) {
    operation->add_nodes = [start = to.extent.begin, bytes = from.extent,
                            context = copier.context.get()](backend::Stream& stream) {
      if (!bytes.empty()) stream.copy(start, bytes, {context, context});
    };
  } else {
    operation->add_nodes = [&kernels = kernels_of(copier), written = KernelView(copier, to),
                            read = KernelView(copier, from)](backend::Stream& stream) {
      kernels.gather(stream, written.operand(stream), read.operand(stream));
    };
  }
  return add(std::move(operation), options.stream,
             std::array{Use{from, true, false}, Use{to, false, true}});
}

Operation* CaptureCalls::add_half(Side side, std::uint64_t id, const View& view,
                                  const TransferOptions& options) {
  DeviceState& device = memory_of(view).state;
  const bool sends = side == Side::send;
  const std::string peer = peers_.is_self(options.peer) ? "" : options.peer;
  auto draft = store_.make<CapturedOperation>(
      device, fmt::format("{} {}{}", transfer::name_of(side), id,
                          peer.empty() ? "" : (sends ? " to " : " from ") + quote(peer)));
  const kernels::CopyKernels& kernels = kernels_of(device);
  const auto post = [&](CapturedGraph& graph, CapturedOperation& operation) {
    GraphHalf half{side, id, peer, view.extent.size(), options.timeout};
    half.captured = std::make_shared<device::CapturedHalf>(
        side, make_pinned<kernels::HalfWords>(device),
        allocate_for_graph(device, backend::Space::device,
                           kernels::ReplayArguments::scratch_bytes));
    operation.add_nodes = [captured = half.captured, &kernels, own = KernelView(device, view),
                           &words = graph.words(device)](backend::Stream& stream) {
      captured->add_copy(stream, kernels, own.operand(stream), words);
    };
    transfer::Half facts = half_of(side, view, options);
    facts.id = id;
    const device::CapturedHalf* const partner = pairs_.post(half, facts);
    if (sends && partner != nullptr && graph.has_nodes_of(partner)) {
      const Failure cycle = make_failure(
          Errc::invalid_argument,
          "the pair would wait for itself, in a cycle: its graph waits for the receive before it "
          "sends; capture the send first");
      half.stop(cycle);
      graph.fail(cycle, true);
    }
    return half;
  };
  return add(std::move(draft), options.stream, std::array{Use{view, sends, !sends}}, post);
}

void CaptureCalls::wait_on(CapturedOperation& operation, Stream stream) {
  const std::shared_ptr<CapturedGraph> graph = join(operation, stream);
  std::map<const DeviceState*, Failure> unseen;
  graph->take_failure(unseen, &operation.device);
  if (!unseen.empty()) raise(unseen.begin()->second);
}

void CaptureCalls::enqueue_wait(CapturedOperation& operation, Stream stream,
                                const device::Done& before_release) {
  const std::shared_ptr<CapturedGraph> graph = join(operation, stream);
  if (before_release) graph->before_release(before_release);
}

}  // namespace peerlane::runtime
