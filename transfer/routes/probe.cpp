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

bool probe(backend::Context& from, backend::Context& to) {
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
    sender->copy_with_host(backend::Direction::upload, {source.extent().begin, probe_bytes},
                           pinned.extent().begin);
  });
  // The target may hold the bytes of an earlier probe.
  complete(*receiver, [&] { receiver->fill(target.extent(), 0); });
  complete(*sender, [&] { sender->copy(target.extent().begin, to, source.extent()); });
  std::fill(words.begin(), words.end(), 0);
  complete(*receiver, [&] {
    receiver->copy_with_host(backend::Direction::download, {target.extent().begin, probe_bytes},
                             pinned.extent().begin);
  });

  for (std::size_t i = 0; i < words.size(); ++i) {
    if (words[i] != expected(i)) return false;
  }
  return true;
}

}  // namespace peerlane::transfer
