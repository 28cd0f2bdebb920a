#pragma once

#include <peerlane/runtime.hpp>

#include <mutex>
#include <string>
#include <vector>

#include "net/fabric.hpp"
#include "transfer/probe.hpp"
#include "transfer/transports/chunk_pipeline.hpp"

namespace peerlane::transfer {

/// What the `ucx` transports of all of a runtime's peers share. Thread-safe.
struct UcxContext {
  /// The `Frame::Feature`s that such a runtime offers.
  static std::uint64_t features(const RuntimeOptions& options);

  explicit UcxContext(Staging& memory) : staging(memory) {}

  /// Started when it is first needed. Throws if that fails.
  net::Fabric& fabric();
  void stop();

  Staging& staging;
  std::unique_ptr<Probe> probe;  ///< Confined to the fabric's thread.

 private:
  std::mutex mutex_;
  std::unique_ptr<net::Fabric> fabric_;
};

/// The `ucx` route: chunks through UCX. That is started by the first receive that wants it, on
/// either side, and a receive takes it only once a probe has come that way.
class UcxTransport final : public Transport, private ChunkPipeline::Wire {
 public:
  UcxTransport(Link& link, UcxContext& shared, std::shared_ptr<ChunkPipeline> chunks)
      : link_(link), shared_(shared), chunks_(std::move(chunks)) {}

  [[nodiscard]] Route route() const noexcept override { return Route::ucx; }
  [[nodiscard]] bool is_default() const noexcept override {
    return is_agreed() && (link_.terms.features & Frame::rdma) != 0;
  }
  /// Its chunks may lie on the GPU, where a pinned stage would only slow them.
  bool prepare(PeerTransfer& half) override { return half.insisted || is_default(); }
  bool serve(const PeerTransferPtr& receive, std::optional<RouteReason>& reason) override;
  void start(PeerTransferPtr send) override;
  bool handle(const Frame& frame, std::string_view body) override;
  void flush() override { chunks_->flush(); }
  void close() override;

 private:
  struct Sample;

  [[nodiscard]] bool is_agreed() const noexcept { return (link_.terms.features & Frame::ucx) != 0; }
  [[nodiscard]] bool is_connected() const noexcept { return own_ && other_; }
  void choose(const PeerTransferPtr& receive);
  void open();
  void take_address(const Frame& frame, std::string_view body);
  void take_chunk(const Frame& frame);
  void probe();
  void conclude(const Failure& failure);
  /// Runs `then` unless UCX has failed, which ends the connection.
  net::Done or_fail(std::function<void()> then);

  [[nodiscard]] bool stages_on_device(const PeerTransfer& half) const override;
  void send(const Chunk& chunk, std::function<void()> written) override;

  Link& link_;
  UcxContext& shared_;
  const std::shared_ptr<ChunkPipeline> chunks_;

  bool was_opened_ = false;
  std::unique_ptr<net::Fabric::Port> port_;
  std::optional<net::Fabric::Opened> own_;
  std::shared_ptr<Sample> sample_;
  std::optional<std::string> other_;
  std::optional<bool> works_;  ///< Towards this side.
  std::vector<PeerTransferPtr> waiting_;
  std::shared_ptr<net::Done> deadline_;
  // A probe's tag is the connection's token, and each chunk's is one more than the last.
  std::uint64_t last_sent_ = link_.terms.token;
  std::uint64_t last_announced_ = link_.terms.token;
};

}  // namespace peerlane::transfer
