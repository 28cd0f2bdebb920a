#pragma once

#include "runtime/captured_graphs.hpp"
#include "runtime/captured_pairs.hpp"

namespace peerlane::runtime {

/// Turns the calls whose stream is being captured into nodes of the caller's graph, and keeps eager
/// work from racing with its replays. Thread-safe.
///
/// `eager` makes the same call as an operation. It is tried first: it finds a capture without
/// another call of the driver's, and then throws before it has done anything.
class CaptureCalls {
 public:
  CaptureCalls(std::function<std::shared_ptr<detail::Service>()> service, Scheduler& scheduler,
               scheduler::OperationStore& store, transfer::Coordinator& coordinator,
               transfer::Peers& peers, const Devices& devices, Worker& callback_thread,
               std::uint64_t view_pieces);

  template <class Eager>
  Operation* launch(LocalDevice& device, const detail::LaunchRequest& request, Eager eager) {
    const Stream stream = request.shape.stream;
    if (!graphs.empty()) check_eager(request);
    return unless_captured(device, stream, eager, [&] { return add_launch(device, request); });
  }
  template <class Eager>
  Operation* fill(const detail::View& to, std::span<const std::byte> pattern, Stream stream,
                  Eager eager) {
    check_eager(to, Side::receive, stream);
    return unless_captured(memory_of(to).state, stream, eager,
                           [&] { return add_fill(to, pattern, stream); });
  }
  template <class Eager>
  Operation* copy(const detail::View& from, const detail::View& to, const TransferOptions& options,
                  Eager eager) {
    check_eager(from, Side::send, options.stream);
    check_eager(to, Side::receive, options.stream);
    return unless_captured(memory_of(from).state, options.stream, eager,
                           [&] { return add_copy(from, to, options); });
  }
  template <class Eager>
  Operation* transfer(Side side, std::uint64_t id, const detail::View& view,
                      const TransferOptions& options, Eager eager) {
    check_eager(view, side, options.stream);
    return unless_captured(memory_of(view).state, options.stream, eager,
                           [&] { return add_half(side, id, view, options); });
  }

  /// For the calls that cannot be captured. A `send` reads the view, and a `receive` writes it.
  void check_eager(const detail::View& view, Side like, Stream stream) {
    if (!graphs.empty())
      graphs.check_eager(view, like == Side::send, like == Side::receive, stream, view_pieces_);
  }

  // As `Service` has them.
  static void wait_on(CapturedOperation& operation, Stream stream);
  static void enqueue_wait(CapturedOperation& operation, Stream stream,
                           const device::Done& before_release);

  CapturedGraphs graphs;

 private:
  /// A view, and what a call does with it.
  struct Use {
    detail::View view;
    bool reads;
    bool writes;
  };
  /// Takes a half's turn, once nothing else can refuse its call.
  using Post = std::function<GraphHalf(CapturedGraph&, CapturedOperation&)>;

  template <class Eager, class Add>
  static Operation* unless_captured(DeviceState& device, Stream stream, Eager& eager, Add add) {
    try {
      return eager();
    } catch (const Error& error) {
      if (!stream || error.code() != Errc::invalid_argument || !device.context->capture(stream))
        throw;
    }
    return add();
  }

  void check_eager(const detail::LaunchRequest& request);
  Operation* add_launch(LocalDevice& device, const detail::LaunchRequest& request);
  Operation* add_fill(const detail::View& to, std::span<const std::byte> pattern, Stream stream);
  Operation* add_copy(const detail::View& from, const detail::View& to,
                      const TransferOptions& options);
  Operation* add_half(Side side, std::uint64_t id, const detail::View& view,
                      const TransferOptions& options);
  /// Returns a reference for the caller's future.
  Operation* add(Draft<CapturedOperation> draft, Stream stream, std::span<const Use> uses,
                 const Post& post = {});
  /// Waits for the eager work that a use conflicts with, and throws if that has failed.
  void await_eager(const Use& use);

  const std::function<std::shared_ptr<detail::Service>()> service_;
  Scheduler& scheduler_;
  scheduler::OperationStore& store_;
  const transfer::Coordinator& coordinator_;
  transfer::Peers& peers_;
  const std::uint64_t view_pieces_;
  CapturedPairs pairs_;
};

}  // namespace peerlane::runtime
