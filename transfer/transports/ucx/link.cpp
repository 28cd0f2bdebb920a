#include "transfer/transports/ucx/link.hpp"

#include "base/environment.hpp"
#include "base/log.hpp"
#include "memory/host_block.hpp"

namespace peerlane::transfer {

namespace {

// Without RDMA, UCX would take GPU memory through the host itself, and slowly.
bool stages_on_gpu(const Hub& hub, const net::Fabric::Opened& ucx) {
  static const std::string wanted = environment("PEERLANE_UCX_STAGING");
  static const bool pays = wanted.empty() ? net::Fabric::has_rdma_device() : wanted == "device";
  return pays && ucx.takes_gpu_memory && !hub.context.is_host();
}

}  // namespace

/// A probe in each direction, in the memory that chunks will be staged in. Its calls block, and are
/// for the fabric's thread.
struct UcxLink::Sample {
  void prepare(Hub& hub) {
    if (!hub.fabric_probe) hub.fabric_probe = std::make_unique<Probe>(hub.context);
    on_gpu = stages_on_gpu(hub, opened);
    const auto& pool = on_gpu ? hub.device_staging : hub.staging;
    for (net::Fabric::Bytes* each : {&out, &in}) {
      *each = {memory::hold(pool, pool->allocate(Probe::bytes)), Probe::bytes};
      if (!each->memory) raise(Errc::out_of_memory, "there is no room for a probe");
    }
    hub.fabric_probe->write(address_of(out.memory.get()), on_gpu);
    hub.fabric_probe->clear(address_of(in.memory.get()), on_gpu);
  }

  void check(Hub& hub) const {
    if (!hub.fabric_probe->finds(address_of(in.memory.get()), on_gpu))
      raise(Errc::unavailable, "a probe arrived with wrong bytes (check IOMMU and ACS)");
  }

  net::Fabric::Opened opened;
  bool on_gpu = false;
  net::Fabric::Bytes out;
  net::Fabric::Bytes in;
};

void UcxLink::choose(const PeerTransferPtr& receive) {
  if (works_)
    return session_.receives.go(*receive, !*works_            ? RouteReason::ucx_failed
                                          : receive->insisted ? RouteReason::asked_for_ucx
                                                              : RouteReason::rdma);
  waiting_.push_back(receive);
  session_.send_frame({.type = Frame::Type::paired, .serial = receive->serial});
  open();
}

void UcxLink::open() {
  if (std::exchange(was_opened_, true)) return;
  sample_ = std::make_shared<Sample>();
  const net::Done announce = [this](const Failure& failure) {
    if (failure) {
      session_.send_failure({.type = Frame::Type::ucx_address}, failure);
      return conclude(failure);
    }
    own_ = sample_->opened;
    session_.send_frame({.type = Frame::Type::ucx_address}, own_->address);
    probe();
  };
  if (const Failure failure = attempt([&] {
        if (!hub_.fabric)
          hub_.fabric = net::Fabric::start([&context = hub_.context] { context.adopt_thread(); });
        port_ =
            hub_.fabric->open({sample_, &sample_->opened},
                              [&hub = hub_, sample = sample_,
                               then = carrier_.guarded(announce)](const Failure& refusal) {
                                then(refusal ? refusal : attempt([&] { sample->prepare(hub); }));
                              });
      }))
    return announce(failure);

  deadline_ = std::make_shared<net::Done>(carrier_.guarded([this](const Failure&) {
    conclude(make_failure(Errc::timeout, "no probe came within {:.3g} s; check UCX_NET_DEVICES",
                          seconds(timeout_)));
  }));
  hub_.network->after(timeout_, [weak = std::weak_ptr(deadline_)] {
    if (const auto expire = weak.lock()) (*expire)({});
  });
}

void UcxLink::take_address(const Frame& frame, std::string_view body) {
  require_frame(!other_ && !body.empty(), "a UCX address out of turn");
  if (frame.error != 0)
    return conclude(make_failure(Errc::unavailable, "on its side: {}", quote(body, 1000)));
  other_ = body;
  own_ ? probe() : open();
}

void UcxLink::probe() {
  if (!is_connected()) return;
  port_->connect(*other_);
  const std::shared_ptr<Sample> sample = std::exchange(sample_, {});
  const net::Done judge = carrier_.guarded([this](const Failure& outcome) { conclude(outcome); });
  receive(0, sample->in, [&hub = hub_, sample, judge](const Failure& failure) {
    judge(failure ? failure : attempt([&] { sample->check(hub); }));
  });
  send(0, sample->out, [judge](const Failure& failure) {
    if (failure) judge(failure);
  });
}

void UcxLink::conclude(const Failure& failure) {
  if (works_) return;
  works_ = !failure;
  if (failure)
    log::warning(
        fmt::format("UCX does not work with {}: {}", quote(session_.peer()), failure->what()));
  for (const PeerTransferPtr& receive : std::exchange(waiting_, {})) {
    if (receive->session != nullptr) choose(receive);
  }
}

bool UcxLink::stages_on_device(const PeerTransfer& half) const {
  return stages_on_gpu(hub_, *own_) && half.reach != backend::Reach::host &&
         &half.server->context() == &hub_.context;
}

void UcxLink::send(std::uint64_t number, net::Fabric::Bytes bytes, net::Done done) {
  port_->send(token_ + number, std::move(bytes), std::move(done));
}

void UcxLink::receive(std::uint64_t number, net::Fabric::Bytes bytes, net::Done done) {
  port_->receive(token_ + number, std::move(bytes), std::move(done));
}

void UcxLink::close() {
  port_.reset();
  waiting_.clear();
  deadline_.reset();
}

}  // namespace peerlane::transfer
