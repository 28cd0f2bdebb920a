#include "transfer/transports/ucx/transport.hpp"

#include "base/environment.hpp"
#include "base/log.hpp"
#include "transfer/peer/peer_context.hpp"

namespace peerlane::transfer {

namespace {

// Without RDMA, UCX would take GPU memory through the host itself, and slowly.
bool stages_on_gpu(const Staging& staging, const net::Fabric::Opened& ucx) {
  static const std::string wanted = environment("PEERLANE_UCX_STAGING");
  static const bool pays = wanted.empty() ? net::Fabric::has_rdma_device() : wanted == "device";
  return pays && ucx.takes_gpu_memory && !staging.context.is_host();
}

}  // namespace

/// A probe in each direction, in the memory that chunks will be staged in. Its calls block, and are
/// for the fabric's thread.
struct UcxTransport::Sample {
  void prepare(UcxContext& shared) {
    if (!shared.probe) shared.probe = std::make_unique<Probe>(shared.staging.context);
    on_gpu = stages_on_gpu(shared.staging, opened);
    for (net::Fabric::Bytes* each : {&out, &in}) {
      *each = {shared.staging.allocate(Probe::bytes, on_gpu), Probe::bytes};
      if (!each->memory) raise(Errc::out_of_memory, "there is no room for a probe");
    }
    shared.probe->write(address_of(out.memory.get()), on_gpu);
    shared.probe->clear(address_of(in.memory.get()), on_gpu);
  }

  void check(UcxContext& shared) const {
    if (!shared.probe->finds(address_of(in.memory.get()), on_gpu))
      raise(Errc::unavailable, "a probe arrived with wrong bytes (check IOMMU and ACS)");
  }

  net::Fabric::Opened opened;
  bool on_gpu = false;
  net::Fabric::Bytes out;
  net::Fabric::Bytes in;
};

// UCX does not encrypt.
std::uint64_t UcxContext::features(const RuntimeOptions& options) {
  if (!net::Fabric::is_built() || options.tls || options.name.empty()) return 0;
  return Frame::ucx | (net::Fabric::has_rdma_device() ? Frame::rdma : std::uint64_t{0});
}

net::Fabric& UcxContext::fabric() {
  const std::lock_guard lock(mutex_);
  if (!fabric_)
    fabric_ = net::Fabric::start([&context = staging.context] { context.adopt_thread(); });
  return *fabric_;
}

void UcxContext::stop() {
  fabric_.reset();
  probe.reset();
}

bool UcxTransport::serve(const PeerTransferPtr& receive, std::optional<RouteReason>& reason) {
  const bool can = receive->insisted ? is_agreed() : is_default();
  if (can) choose(receive);
  if (!can && receive->insisted) reason = RouteReason::without_ucx;
  return can;
}

void UcxTransport::choose(const PeerTransferPtr& receive) {
  if (works_ && !*works_) return link_.decline(route(), receive, RouteReason::ucx_failed);
  if (works_)
    return link_.session.receives.go(
        *receive, receive->insisted ? RouteReason::asked_for_ucx : RouteReason::rdma);
  waiting_.push_back(receive);
  link_.session.send_frame({.type = Frame::Type::paired, .serial = receive->serial});
  open();
}

void UcxTransport::open() {
  if (std::exchange(was_opened_, true)) return;
  sample_ = std::make_shared<Sample>();
  const net::Done announce = [this](const Failure& failure) {
    if (failure) {
      link_.session.send_failure({.type = Frame::Type::ucx_address}, failure);
      return conclude(failure);
    }
    own_ = sample_->opened;
    link_.session.send_frame({.type = Frame::Type::ucx_address}, own_->address);
    probe();
  };
  if (const Failure failure = attempt([&] {
        port_ = shared_.fabric().open(
            {sample_, &sample_->opened}, [&shared = shared_, sample = sample_,
                                          then = link_.guarded(announce)](const Failure& refusal) {
              then(refusal ? refusal : attempt([&] { sample->prepare(shared); }));
            });
      }))
    return announce(failure);

  const auto timeout =
      std::max<std::chrono::nanoseconds>(link_.terms.silence, std::chrono::seconds(10));
  deadline_ = std::make_shared<net::Done>(link_.guarded([this, timeout](const Failure&) {
    conclude(make_failure(Errc::timeout, "no probe came within {:.3g} s; check UCX_NET_DEVICES",
                          seconds(timeout)));
  }));
  link_.context.network->after(timeout, [weak = std::weak_ptr(deadline_)] {
    if (const auto expire = weak.lock()) (*expire)({});
  });
}

void UcxTransport::take_address(const Frame& frame, std::string_view body) {
  require_frame(!other_ && !body.empty(), "a UCX address out of turn");
  if (frame.error != 0)
    return conclude(make_failure(Errc::unavailable, "on its side: {}", quote(body, 1000)));
  other_ = body;
  own_ ? probe() : open();
}

void UcxTransport::probe() {
  if (!is_connected()) return;
  port_->connect(*other_);
  const std::shared_ptr<Sample> sample = std::exchange(sample_, {});
  const net::Done judge = link_.guarded([this](const Failure& outcome) { conclude(outcome); });
  port_->receive(link_.terms.token, sample->in,
                 [&shared = shared_, sample, judge](const Failure& failure) {
                   judge(failure ? failure : attempt([&] { sample->check(shared); }));
                 });
  port_->send(link_.terms.token, sample->out, [judge](const Failure& failure) {
    if (failure) judge(failure);
  });
}

void UcxTransport::conclude(const Failure& failure) {
  if (works_) return;
  works_ = !failure;
  if (failure)
    log::warning(
        fmt::format("UCX does not work with {}: {}", quote(link_.session.peer()), failure->what()));
  for (const PeerTransferPtr& receive : std::exchange(waiting_, {})) {
    if (receive->session != nullptr) choose(receive);
  }
}

bool UcxTransport::stages_on_device(const PeerTransfer& half) const {
  return stages_on_gpu(shared_.staging, *own_) && !half.reach.is_pinned &&
         &half.server->context() == &shared_.staging.context;
}

net::Done UcxTransport::or_fail(std::function<void()> then) {
  return link_.guarded([this, then = std::move(then)](const Failure& failure) {
    failure ? link_.fail_soon(failure, Frame::rdma) : then();
  });
}

void UcxTransport::start(PeerTransferPtr send) {
  require_frame(is_connected(), "the route ucx, which the two do not have");
  chunks_->add(std::move(send), *this);
}

void UcxTransport::send(const Chunk& chunk, std::function<void()> written) {
  link_.session.send_frame({.type = Frame::Type::ucx_data,
                            .kind = chunk.is_small ? std::uint8_t{0} : std::uint8_t{1},
                            .serial = chunk.frame.serial,
                            .first = chunk.frame.first,
                            .second = chunk.frame.length});
  port_->send(++last_sent_, {chunk.memory, chunk.frame.length}, or_fail(std::move(written)));
}

bool UcxTransport::handle(const Frame& frame, std::string_view body) {
  if (!is_agreed() ||
      (frame.type != Frame::Type::ucx_address && frame.type != Frame::Type::ucx_data))
    return false;
  frame.type == Frame::Type::ucx_data ? take_chunk(frame) : take_address(frame, body);
  return true;
}

// Even that of a receive that is over is fetched, or its sender would keep it for good.
void UcxTransport::take_chunk(const Frame& frame) {
  require_frame(is_connected() && frame.second >> 32 == 0, "a chunk of {} bytes on UCX",
                frame.second);
  const PeerTransferPtr receive = link_.session.receives.receive_of(frame.serial, route());
  Chunk announced{frame, frame.kind == 0,
                  receive && frame.second > 0 && stages_on_device(*receive)};
  announced.frame.length = static_cast<std::uint32_t>(frame.second);
  chunks_->expect(std::move(announced), route(),
                  [this, tag = ++last_announced_](const Chunk& chunk) {
                    // UCX may have read the sender's staging memory, which that takes back when it
                    // gives up. So the sender has the last word.
                    port_->receive(tag, {chunk.memory, chunk.frame.length}, or_fail([this, chunk] {
                                     chunks_->land(chunk, route(), &Receives::pulled);
                                   }));
                  });
}

void UcxTransport::close() {
  chunks_->close();
  port_.reset();
  waiting_.clear();
  deadline_.reset();
}

}  // namespace peerlane::transfer
