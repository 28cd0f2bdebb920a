#include "transfer/transports/transports.hpp"

#include "transfer/transports/ipc/transport.hpp"
#include "transfer/transports/tcp/transport.hpp"
#include "transfer/transports/ucx/transport.hpp"

namespace peerlane::transfer {

Transports::Transports(const RuntimeOptions& options,
                       const std::shared_ptr<backend::Context>& pinner)
    : features((exports(options) ? Frame::ipc : std::uint64_t{0}) | UcxContext::features(options)),
      staging_(pinner),
      ucx_(std::make_unique<UcxContext>(staging_)) {}

Transports::~Transports() = default;

void Transports::expect_channel() {
  const std::lock_guard lock(mutex_);
  if (!ipc_) ipc_ = std::make_unique<IpcThreads>();
}

std::vector<std::unique_ptr<Transport>> Transports::open(Link& link) {
  const auto chunks = std::make_shared<ChunkPipeline>(link, staging_);
  std::vector<std::unique_ptr<Transport>> all;
  all.push_back(
      std::make_unique<IpcTransport>(link, link.side_socket() != nullptr ? ipc_.get() : nullptr));
  all.push_back(std::make_unique<UcxTransport>(link, *ucx_, chunks));
  all.push_back(std::make_unique<TcpTransport>(link, chunks));
  return all;
}

void Transports::add_to(Stats& stats) {
  const std::lock_guard lock(mutex_);
  if (ipc_) stats.ipc_mappings = ipc_->mappings;
}

// In this order, what each has kept goes to those after it.
void Transports::stop() {
  staging_.stop();
  ucx_->stop();
  if (!ipc_) return;
  ipc_->mapper.stop();
  ipc_->unmapper.stop();
}

}  // namespace peerlane::transfer
