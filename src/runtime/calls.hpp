#pragma once

#include "memory/host_block.hpp"
#include "runtime/launch_operations.hpp"
#include "runtime/local_memory.hpp"
#include "runtime/local_service.hpp"
#include "runtime/service.hpp"
#include "runtime/streaming_read_operation.hpp"
#include "runtime/streaming_write.hpp"
#include "scheduler/scheduler.hpp"

namespace peerlane::runtime {

struct LocalProgram final : detail::Program {
  LocalProgram(std::shared_ptr<detail::Service> owner, std::shared_ptr<jit::Program> kernels)
      : Program(std::move(owner)), program(std::move(kernels)) {}
  ~LocalProgram() override {
    if (service->forked()) abandon(program);
  }

  std::shared_ptr<jit::Program> program;
};

/// Turns the calls that return a future into operations, and submits them. Thread-safe. Each
/// returns a reference for that future.
class Calls {
 public:
  using View = detail::View;

  Calls(scheduler::OperationStore& store, Scheduler& scheduler, std::uint64_t view_pieces)
      : store_(store), scheduler_(scheduler), view_pieces_(view_pieces) {}

  // copy_calls.cpp
  Operation* write(DeviceState& device, std::span<const detail::Written> parts, Stream stream);
  Operation* write_from(DeviceState& device, std::span<const View> parts, const ByteSource& source);
  Operation* read(DeviceState& device, std::span<const View> parts, Stream stream);
  Operation* read_into(View from, std::byte* to, Stream stream);
  Operation* read_streaming(DeviceState& device, std::span<const View> parts,
                            std::function<void(StreamingRead&)> opened);
  Operation* fill(View to, std::span<const std::byte> pattern, Stream stream);
  Operation* observe(View view, Stream stream);
  Operation* transfer(Side side, std::uint64_t id, View view, const TransferOptions& options);
  Operation* copy(View from, View to, const TransferOptions& options);
  Operation* transfer_with_peer(Side side, std::uint64_t id, View view,
                                const TransferOptions& options);
  /// `any` is some device.
  Operation* message(DeviceState& any, Side side, std::uint64_t id,
                     std::span<const std::byte> bytes, const MessageOptions& options);

  // launch_calls.cpp
  Operation* launch(DeviceState& device, const detail::LaunchRequest& request);
  std::shared_ptr<detail::Stopwatch> start_profile(std::shared_ptr<detail::Service> service,
                                                   DeviceState& device);
  Operation* end_profile(detail::Stopwatch& stopwatch);

 private:
  using Preparation = Scheduler::Preparation;

  /// Runs a step of a call: misuse is thrown, and all else goes to the future.
  template <class Step>
  static void prepare(Preparation& preparation, Step step) {
    Failure failure = attempt(step);
    if (!failure) return;
    const Errc code = failure->code();
    if (code == Errc::invalid_argument || code == Errc::compile_failed || code == Errc::not_found)
      raise(failure);
    preparation.failure = std::move(failure);
  }

  Preparation gate_on(DeviceState& device, Stream stream) {
    Preparation preparation{{nullptr, {&store_}}, {}};
    if (!stream) return preparation;
    prepare(preparation, [&] {
      if (backend::FencePtr fence = device.context->record(stream))
        preparation.gate = store_.make<scheduler::GateOperation>(device, std::move(fence));
    });
    return preparation;
  }

  memory::HostBlock host_block(DeviceState& device, std::uint64_t bytes);
  void add_part(HostCopyOperation& operation, View view) const;
  void give_block(HostCopyOperation& operation);
  template <class Fill>
  Operation* submit_with_block(Draft<HostCopyOperation> operation, Stream stream, Fill fill_part);
  void feed(StreamingWrite& write, std::span<const HostCopyOperation::Part> parts,
            const ByteSource& source);
  template <class Kind = scheduler::TransferOperation>
  Draft<Kind> make_half(Side side, std::uint64_t id, View view, const TransferOptions& options);

  void add_bounds_checks(LaunchOperation& launch);
  Operation* submit_after_read(Draft<LaunchOperation> launch, View grid, Preparation preparation);

  scheduler::OperationStore& store_;
  Scheduler& scheduler_;
  const std::uint64_t view_pieces_;
};

}  // namespace peerlane::runtime
