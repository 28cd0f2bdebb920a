#include "transfer/probe.hpp"

#include <algorithm>
#include <numeric>
#include <span>
#include <thread>

#include "backend/open.hpp"
#include "base/clock.hpp"
#include "base/log.hpp"
#include "base/spin.hpp"
#include "base/topology.hpp"

namespace peerlane::transfer {
namespace {

constexpr int timed_copies = 8;

std::span<std::uint64_t> words_at(Address host) {
  return {static_cast<std::uint64_t*>(pointer_to(host)), Probe::bytes / 8};
}

backend::Context& unless_stuck(backend::Context& context) {
  context.check_not_stuck();
  return context;
}

}  // namespace

Probe::Probe(backend::Context& context)
    : context_(unless_stuck(context)),
      scratch_(context, backend::Space::device, bytes),
      pinned_(context, backend::Space::pinned, bytes),
      stream_(context.make_stream([] {})) {}

/// Runs one step to its end, even if it throws, so that no later one and no clean-up overtakes it.
template <class Step>
void Probe::complete(Step step, Time deadline) {
  const Failure refusal = attempt(step);
  const backend::FencePtr fence = stream_->record();
  Failure fault;
  for (Spinner spinner; !fence->poll(fault);) {
    if (spinner.pause() > Spinner::limit())
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    if (Clock::now() < deadline || fence->poll(fault)) continue;
    stream_->abandon();
    log::warning(
        fmt::format("a probe on {} has not ended; if peer access is broken here (IOMMU, ACS), set "
                    "PEERLANE_PEER_ACCESS=0",
                    context_.info().name));
    raise(Errc::device_lost, "it has not ended after {} s, and only a restart frees {} of it",
          timeout.count(), context_.info().name);
  }
  if (fault || refusal) raise(fault ? fault : refusal);
}

void Probe::write(Address to, bool on_device) {
  for (std::size_t i = 0; std::uint64_t & word : words_at(on_device ? pinned_.extent().begin : to))
    word = Probe::word(i++);
  if (on_device) complete([&] { stream_->copy(to, pinned_.extent(), {&context_, nullptr}); });
}

void Probe::clear(Address at, bool on_device) {
  const Extent all{at, at + bytes};
  if (!on_device) return fill_on_host(all, 0);
  complete([&] { stream_->fill(all, 0); });
}

bool Probe::finds(Address at, bool on_device) {
  const Address host = on_device ? pinned_.extent().begin : at;
  if (on_device) {
    clear(host, false);
    complete([&] { stream_->copy(host, {at, at + bytes}, {nullptr, &context_}); });
  }
  std::size_t index = 0;
  return std::ranges::all_of(words_at(host),
                             [&](std::uint64_t word) { return word == Probe::word(index++); });
}

// Only this step can meet a broken link. The others wait for as long as the application keeps the
// GPU busy, so that its work does not count against the timeout.
void Probe::carry(Address to, Address from, const backend::Context& target,
                  const kernels::CopyKernels* kernels) {
  const std::uint64_t copied = kernels != nullptr ? bytes / 2 : bytes;
  const auto cross = [&] {
    stream_->copy(to, {from, from + copied}, {&target, &context_});
    if (kernels != nullptr)
      kernels->copy_and_signal(*stream_, {to + copied, from + copied, bytes - copied},
                               {pinned_.extent().begin, 0});
  };
  complete(cross, Clock::now() + timeout);
}

bool Probe::reads(Address mapped, const kernels::CopyKernels* kernels) {
  clear(scratch());
  carry(scratch(), mapped, context_, kernels);
  return finds(scratch());
}

bool Probe::reads_by(Address mapped, const Make& make) {
  const Address host = pinned_.extent().begin;
  clear(host, false);
  make({host, mapped, bytes});
  return finds(host, false);
}

bool Probe::writes(Address mapped, const kernels::CopyKernels& kernels) {
  return writes_by(mapped, [&](kernels::Copy copy) {
    complete([&] { kernels.copy_each(*stream_, {&copy, 1}); }, Clock::now() + timeout);
  });
}

// The words are new each time, since an earlier probe may have left its own there.
bool Probe::writes_by(Address mapped, const Make& make) {
  const Address out = pinned_.extent().begin;
  const Address back = out + written_bytes;
  const std::span<std::uint64_t> words = words_at(out).first(2 * written_bytes / 8);
  std::iota(words.begin(), words.end(),
            static_cast<std::uint64_t>(Clock::now().time_since_epoch().count()));
  make({mapped, out, written_bytes});
  make({back, mapped, written_bytes});
  return std::ranges::equal(words.first(written_bytes / 8), words.last(written_bytes / 8));
}

// A try can only come out too long, as when this thread or the link was kept waiting.
Probe::Duration Probe::time(Address to, Address from, backend::Ends ends, bool may_hang) {
  Duration best = Duration::max();
  for (int tries = 0; tries < 3; ++tries) {
    std::shared_ptr<const backend::Timestamp> start;
    std::shared_ptr<const backend::Timestamp> end;
    const auto copies = [&] {
      start = stream_->stamp();
      for (int i = 0; i < timed_copies; ++i) stream_->copy(to, {from, from + bytes}, ends);
      end = stream_->stamp();
    };
    complete(copies, may_hang ? Clock::now() + timeout : never);
    best = std::min(best, end->since(*start));
  }
  return std::max(best, Duration(1));
}

bool are_across_host_bridges(const std::string& one, const std::string& other) {
  const PciDistance distance =
      Topology().distance(backend::pci_address(one), backend::pci_address(other));
  return distance == PciDistance::node || distance == PciDistance::sys;
}

bool is_slower_than_staging(Probe::Duration direct, Probe::Duration staged,
                            const std::string& way) {
  const auto gigabytes_per_second = [](Probe::Duration time) {
    return static_cast<double>(timed_copies * Probe::bytes) / static_cast<double>(time.count());
  };
  log::info(
      fmt::format("{} crosses PCIe host bridges: {:.1f} GB/s by peer access, {:.1f} GB/s staged",
                  way, gigabytes_per_second(direct), gigabytes_per_second(staged)));
  return 2 * direct > 3 * staged;
}

std::shared_ptr<backend::Segment> allocate_like_pool(backend::Context& context, bool exports) {
  constexpr std::uint64_t bytes = backend::Segment::min_bytes;
  const auto segment = exports ? context.make_segment(bytes) : nullptr;
  return segment ? segment : context.allocate_virtual(backend::Space::device, bytes);
}

PeerAccess probe(const device::Site& site, backend::Context& to, Address in_vmm) {
  Probe sender(*site.context);
  Probe receiver(to);
  sender.write(sender.scratch());
  const auto arrives = [&](Address at) {
    receiver.clear(at);
    sender.carry(at, sender.scratch(), to, site.kernels.get());
    return receiver.finds(at);
  };
  if (!arrives(receiver.scratch()) || (in_vmm != 0 && !arrives(in_vmm))) return {};
  PeerAccess access{true, sender.reads(receiver.scratch(), site.kernels.get()) &&
                              (in_vmm == 0 || sender.reads(in_vmm, site.kernels.get()))};
  const DeviceInfo& from = site.context->info();
  if (!are_across_host_bridges(from.uuid, to.info().uuid)) return access;
  // A chunk's download overlaps the upload of the one before.
  const bool is_slow =
      is_slower_than_staging(sender.time_carry(receiver.scratch(), sender.scratch(), to),
                             std::max(sender.time_download(), receiver.time_upload()),
                             fmt::format("{} to {}", from.name, to.info().name));
  access.speed = is_slow ? PeerAccess::Speed::slow : PeerAccess::Speed::fast;
  return access;
}

}  // namespace peerlane::transfer
