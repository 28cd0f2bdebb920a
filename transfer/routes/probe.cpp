#include "transfer/routes/probe.hpp"

#include <algorithm>
#include <span>
#include <thread>

#include "base/clock.hpp"
#include "base/log.hpp"

namespace peerlane::transfer {
namespace {

std::span<std::uint64_t> words_at(Address host) {
  return {static_cast<std::uint64_t*>(pointer_to(host)), Probe::bytes / 8};
}

std::uint64_t probe_word(std::size_t index) { return (index + 1) * 0x9e3779b97f4a7c15U; }

}  // namespace

Probe::Probe(backend::Context& context)
    : context_(context),
      scratch_(context, backend::Space::device, bytes),
      pinned_(context, backend::Space::pinned, bytes),
      stream_(context.make_stream([] {})) {}

/// Runs one step to its end, even if it throws, so that no later one and no clean-up overtakes it.
template <class Step>
void Probe::complete(Step step) {
  const Failure refusal = attempt(step);
  const backend::FencePtr fence = stream_->record();
  Failure fault;
  // Nothing can take back what a GPU is stuck in, so all that it can do is say so.
  for (Time warn_at = Clock::now() + std::chrono::seconds(10); !fence->poll(fault);
       std::this_thread::yield()) {
    if (Clock::now() < warn_at) continue;
    warn_at = never;
    log::warning(
        fmt::format("a probe on {} has not ended; if peer access is broken here (IOMMU, ACS), set "
                    "PEERLANE_PEER_ACCESS=0",
                    context_.info().name));
  }
  if (fault || refusal) raise(fault ? fault : refusal);
}

void Probe::write(Address to, bool on_device) {
  for (std::size_t i = 0; std::uint64_t & word : words_at(on_device ? pinned_.extent().begin : to))
    word = probe_word(i++);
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
                             [&](std::uint64_t word) { return word == probe_word(index++); });
}

void Probe::carry(Address to, Address from, const backend::Context& target,
                  const kernels::CopyKernels* kernels) {
  const std::uint64_t copied = kernels != nullptr ? bytes / 2 : bytes;
  complete([&] {
    stream_->copy(to, {from, from + copied}, {&target, &context_});
    if (kernels != nullptr)
      kernels->copy_and_signal(*stream_, {to + copied, from + copied, bytes - copied},
                               {pinned_.extent().begin, 0});
  });
}

bool Probe::reads(Address mapped, const kernels::CopyKernels* kernels) {
  clear(scratch());
  carry(scratch(), mapped, context_, kernels);
  return finds(scratch());
}

bool probe(const Site& site, backend::Context& to, bool in_segments) {
  Probe sender(*site.context);
  Probe receiver(to);
  sender.write(sender.scratch());
  const auto arrives = [&](Address at) {
    receiver.clear(at);
    sender.carry(at, sender.scratch(), to, site.kernels.get());
    return receiver.finds(at);
  };
  const auto segment = in_segments ? to.make_segment(backend::Segment::least_bytes) : nullptr;
  return arrives(receiver.scratch()) && (!segment || arrives(segment->extent().begin));
}

}  // namespace peerlane::transfer
