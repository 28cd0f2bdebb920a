#include "transfer/transports/transports.hpp"

#include "transfer/transports/ipc/transport.hpp"
#include "transfer/transports/tcp/transport.hpp"
#include "transfer/transports/ucx/transport.hpp"

namespace peerlane::transfer {

Transports::Transports(const RuntimeOptions& options, std::span<const device::Site> sites,
                       Worker& callback_thread)
    : staging_(sites, options.limits),
      ipc_(exports(options)
               ? std::make_unique<IpcContext>(sites, staging_.max_stage_bytes,
                                              options.limits.device_pool_bytes, callback_thread)
               : nullptr),
      ucx_(std::make_unique<UcxContext>(options, sites, staging_)),
      features((exports(options) ? Frame::ipc : std::uint64_t{0}) | ucx_->features()) {}

Transports::~Transports() = default;

void Transports::expect_channel() { ipc_->start(); }

void Transports::prepare_unconnected(PeerTransfer& half) const {
  if (ipc_ && half.side == Side::send) EarlySide::prepare_unconnected(half);
  if ((features & Frame::rdma) != 0 && half.insisted.value_or(Route::ucx) == Route::ucx)
    half.region = ucx_->regions().of_half(half);
}

void Transports::prepare(Exposure& exposure) const {
  if ((features & Frame::ucx) != 0) exposure.region = ucx_->regions().of_exposure(exposure);
}

std::vector<std::unique_ptr<Transport>> Transports::open(Link& link) {
  const auto chunks = std::make_shared<ChunkPipeline>(link, staging_);
  std::vector<std::unique_ptr<Transport>> all;
  all.push_back(std::make_unique<IpcTransport>(
      link, link.channel() != nullptr ? ipc_.get() : nullptr, staging_));
  all.push_back(std::make_unique<UcxTransport>(link, *ucx_, chunks));
  all.push_back(std::make_unique<TcpTransport>(link, staging_, chunks));
  return all;
}

void Transports::add_to(Stats& stats) {
  if (ipc_) stats.ipc_mappings = ipc_->mappings;
}

// In this order, what each has kept goes to those after it.
void Transports::stop() {
  staging_.stop();
  ucx_->stop();
  if (ipc_) ipc_->stop();
}

void Transports::trim() {
  ucx_->trim();
  staging_.trim();
  if (ipc_) ipc_->trim();
}

}  // namespace peerlane::transfer
