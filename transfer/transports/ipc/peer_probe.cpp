#include "transfer/transports/ipc/peer_probe.hpp"

#include <future>

#include "net/crypto.hpp"

namespace peerlane::transfer {
namespace {

/// It counts as a copy of the half's, so it ends with that.
void copy_by_step(Link& link, const PeerTransferPtr& half, kernels::Copy copy) {
  auto ended = std::make_shared<std::promise<void>>();
  const std::future<void> end = ended->get_future();
  link.locked(false, [&] {
    if (half->session == nullptr) return;
    device::Move move{
        {{copy.to, copy.to + copy.bytes}}, {{copy.from, copy.from + copy.bytes}}, half->ends(), {}};
    move.crosses_link = true;
    move.done = link.tracked(half, [ended] {});
    half->submit(std::move(move));
  });
  ended.reset();
  half->server->steps->queue();
  end.wait();
  bool is_open = false;
  link.locked(false, [&] { is_open = half->session != nullptr; });
  if (!is_open) raise(Errc::cancelled, "the transfer that needed the probe is over");
}

/// The probe has read the pattern at `mapped`, and so writes there only what others expect. A stage
/// is filled before it is read, and the peer's bus is taken to be like this one's.
bool is_slower_than_host(Probe& probe, const backend::Context& context, Address mapped,
                         const std::string& gpu, bool pushes) {
  const Probe::Duration direct = pushes ? probe.time_carry(mapped, probe.scratch(), context)
                                        : probe.time_carry(probe.scratch(), mapped, context);
  return is_slower_than_staging(
      direct, probe.time_download() + probe.time_upload(),
      fmt::format("{} {} {}", context.info().name, pushes ? "to" : "from", gpu));
}

}  // namespace

// A stream of its own can be abandoned if the link hangs, but may lie behind a parked one.
std::optional<RouteReason> probe_peer(Link& link, IpcContext& shared, const PeerTransferPtr& asker,
                                      const std::string& gpu, const backend::Export& memory,
                                      bool pushes) {
  device::DeviceServer& server = *asker->server;
  backend::Context& context = server.context();
  if (!context.may_reach(gpu)) return RouteReason::no_peer_access;
  IpcContext::Probes* const probes = shared.probes_of(context);
  if (probes == nullptr || !probes->prober) raise(Errc::unavailable, "this GPU cannot probe");
  const std::unique_ptr<backend::Mapping> mapping = context.map(memory);
  const Extent mapped = mapping->extent();
  // Other peers may be probing the same memory, so each writes a part of its own.
  const std::uint64_t parts = (mapped.size() - Probe::bytes) / Probe::written_bytes;
  const Address part = mapped.end - (1 + net::random_token() % parts) * Probe::written_bytes;
  Probe& probe = *probes->prober;
  bool works = false;
  bool is_slow = false;
  const Failure failure = attempt([&] {
    if (server.has_steps() && server.steps->holds_a_queue()) {
      const auto make = [&](kernels::Copy copy) { copy_by_step(link, asker, copy); };
      works = probe.reads_by(mapped.begin, make) && (!pushes || probe.writes_by(part, make));
    } else {
      const kernels::CopyKernels* const kernels = server.copier.kernels();
      works = probe.reads(mapped.begin, kernels) && (!pushes || probe.writes(part, *kernels));
      is_slow = works && are_across_host_bridges(context.info().uuid, gpu) &&
                is_slower_than_host(probe, context, mapped.begin, gpu, pushes);
    }
  });
  if (failure && failure->code() == Errc::device_lost)
    shared.with_end_at_trim<Probe>(std::move(probes->prober));
  if (failure) raise(failure);
  if (is_slow) return RouteReason::slow_probe;
  return works ? std::nullopt : std::optional(RouteReason::wrong_probe);
}

}  // namespace peerlane::transfer
