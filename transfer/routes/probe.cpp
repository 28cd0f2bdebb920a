#include "transfer/routes/probe.hpp"

#include <algorithm>
#include <span>
#include <thread>

#include "memory/block.hpp"

namespace peerlane::transfer {
namespace {

constexpr std::uint64_t probe_bytes = 256 << 10;

/// Runs one step to its end, so that no later one, and no clean-up, can overtake it.
template <class Step>
void complete(backend::Stream& stream, Step step) {
  step();
  const backend::FencePtr fence = stream.record();
  Failure fault;
  while (!fence->poll(fault)) std::this_thread::yield();
  if (fault) raise(fault);
}

}  // namespace

bool probe(const Site& site, backend::Context& to) {
  backend::Context& from = *site.context;
  const memory::Block source(from, backend::Space::device, probe_bytes);
  const memory::Block target(to, backend::Space::device, probe_bytes);
  const memory::Block pinned(from, backend::Space::pinned, probe_bytes);
  const auto sender = from.make_stream([] {});
  const auto receiver = to.make_stream([] {});

  const std::span words(static_cast<std::uint64_t*>(pointer_to(pinned.extent().begin)),
                        probe_bytes / 8);
  const auto expected = [](std::size_t i) { return (i + 1) * 0x9e3779b97f4a7c15U; };
  for (std::size_t i = 0; i < words.size(); ++i) words[i] = expected(i);

  complete(*sender, [&] {
    sender->copy(source.extent().begin, pinned.extent(), {&from, nullptr});
  });
  // The target may hold the bytes of an earlier probe.
  complete(*receiver, [&] { receiver->fill(target.extent(), 0); });
  // A copy can pass where a kernel does not, because the driver may take it through the host.
  const std::uint64_t copied = site.kernels ? probe_bytes / 2 : probe_bytes;
  complete(*sender, [&] {
    const Address start = source.extent().begin;
    sender->copy(target.extent().begin, {start, start + copied}, {&to, &from});
    if (site.kernels)
      site.kernels->copy_and_signal(
          *sender, {target.extent().begin + copied, start + copied, probe_bytes - copied},
          {pinned.extent().begin, 0});
  });
  std::fill(words.begin(), words.end(), 0);
  complete(*receiver, [&] {
    receiver->copy(pinned.extent().begin, target.extent(), {nullptr, &to});
  });

  for (std::size_t i = 0; i < words.size(); ++i) {
    if (words[i] != expected(i)) return false;
  }
  return true;
}

}  // namespace peerlane::transfer
