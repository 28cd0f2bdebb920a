#include "transfer/transports/ucx/gpu_direct.hpp"

#include <future>

#include "memory/host_block.hpp"

namespace peerlane::transfer {
namespace {

/// A port that reads this process's own memory.
class Loopback {
 public:
  explicit Loopback(net::Fabric& fabric) {
    const auto address = std::make_shared<std::string>();
    wait_for([&](const net::Fabric::Done& done) {
      port_ = fabric.open([address, done](const Failure& failure, std::string own) {
        *address = std::move(own);
        done(failure);
      });
    });
    port_->connect(*address);
  }

  void read(const net::RdmaRegionPtr& into, Address to, const net::RdmaRegion& source,
            Address from) {
    wait_for([&](const net::Fabric::Done& done) {
      // UCX chooses its protocol by the size.
      port_->read({into, source.key, {{to, from, 1}, {to + 1, from + 1, Probe::bytes - 1}}}, done);
    });
  }

 private:
  /// Nothing is under way once it returns or throws.
  template <class Start>
  void wait_for(Start start) {
    const auto outcome = std::make_shared<std::promise<Failure>>();
    std::future<Failure> ended = outcome->get_future();
    start([outcome](const Failure& failure) { outcome->set_value(failure); });
    const bool is_late = ended.wait_for(Probe::timeout) == std::future_status::timeout;
    if (is_late) port_.reset();
    const Failure failure = ended.get();
    if (is_late)
      raise(Errc::timeout, "a probe has not passed its adapter in {} s", Probe::timeout.count());
    if (failure) raise(failure);
  }

  std::unique_ptr<net::Fabric::Port> port_;
};

std::uint64_t pool_bytes(std::uint64_t stage_bytes) {
  return round_up(std::clamp<std::uint64_t>(stage_bytes, 4 * Probe::bytes, 256 << 20),
                  memory::Pool::slab_unit);
}

}  // namespace

GpuDirect::GpuDirect(const std::shared_ptr<backend::Context>& gpu, net::Fabric& fabric,
                     std::uint64_t stage_bytes)
    : needs_flush(gpu->rdma_writes() == backend::RdmaWrites::need_flush),
      gpu_(*gpu),
      fabric_(fabric),
      pool_(std::make_shared<memory::Pool>(gpu, backend::Space::device, pool_bytes(stage_bytes),
                                           256)),
      probe_(*gpu) {
  const Address start = pool_->allocate(pool_->limit());
  if (start == 0) raise(Errc::out_of_memory, "it has no room for {} bytes", pool_->limit());
  stages_ = register_memory({start, start + pool_->limit()});
  check(start, start + Probe::bytes);
  // A block that is never released keeps the pool from giving its one slab back.
  pool_->release(start);
  if (pool_->squeeze_in(1) == 0) raise(Errc::out_of_memory, "its memory for stages has gone");
}

void GpuDirect::check(Address out, Address back) {
  std::vector<std::uint64_t> words(Probe::bytes / 8);
  const Address host = address_of(words.data());
  const net::RdmaRegionPtr on_host = fabric_.register_host({host, host + Probe::bytes});
  probe_.write(out);
  probe_.clear(back);
  Loopback loopback(fabric_);
  loopback.read(on_host, host, *stages_, out);
  loopback.read(stages_, back, *on_host, host);
  if (needs_flush) gpu_.flush_rdma_writes();
  if (!probe_.finds(back))
    raise(Errc::unavailable,
          "a probe has passed its adapter with wrong bytes (check IOMMU and ACS)");
}

net::RdmaRegionPtr GpuDirect::register_memory(Extent extent) const {
  net::RdmaRegionPtr region;
  Failure refusal;
  gpu_.as_own_thread([&] { refusal = attempt([&] { region = fabric_.register_gpu(extent); }); });
  if (refusal) raise(refusal);
  return region;
}

std::shared_ptr<std::byte> GpuDirect::stage(std::uint64_t bytes) const {
  return memory::hold(pool_, pool_->squeeze_in(bytes));
}

}  // namespace peerlane::transfer
