#include "transfer/routes/probe.hpp"

#include <algorithm>
#include <span>
#include <thread>

namespace peerlane::transfer {
namespace {

constexpr std::uint64_t probe_bytes = 256 << 10;

class Scratch {
 public:
  Scratch(backend::Context& context, backend::Space space)
      : context_(context), space_(space), start_(context.allocate(space, probe_bytes)) {
    if (start_ == 0) raise(Errc::out_of_memory, "there is no room for {} bytes", probe_bytes);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { context_.free(space_, extent()); }

  [[nodiscard]] Address start() const { return start_; }
  [[nodiscard]] Extent extent() const { return {start_, start_ + probe_bytes}; }

 private:
  backend::Context& context_;
  backend::Space space_;
  Address start_;
};

/// Runs one step to its end, so that no later one, and no clean-up, can overtake it.
template <class Step>
void complete(backend::Stream& stream, Step step) {
  step();
  const backend::FencePtr fence = stream.record();
  Failure fault;
  while (!fence->poll(fault)) std::this_thread::yield();
  if (fault) throw Error(*fault);
}

}  // namespace

bool probe(backend::Context& from, backend::Context& to) {
  const Scratch source(from, backend::Space::device);
  const Scratch target(to, backend::Space::device);
  const Scratch pinned(from, backend::Space::pinned);
  const auto sender = from.make_stream([] {});
  const auto receiver = to.make_stream([] {});

  const std::span words(static_cast<std::uint64_t*>(pointer_to(pinned.start())), probe_bytes / 8);
  const auto expected = [](std::size_t i) { return (i + 1) * 0x9e3779b97f4a7c15U; };
  for (std::size_t i = 0; i < words.size(); ++i) words[i] = expected(i);

  complete(*sender, [&] { sender->upload(source.start(), pinned.extent()); });
  // The target may hold the bytes of an earlier probe.
  complete(*receiver, [&] { receiver->fill(target.extent(), 0); });
  complete(*sender, [&] { sender->copy(target.start(), to, source.extent()); });
  std::fill(words.begin(), words.end(), 0);
  complete(*receiver, [&] { receiver->download(pinned.start(), target.extent()); });

  for (std::size_t i = 0; i < words.size(); ++i) {
    if (words[i] != expected(i)) return false;
  }
  return true;
}

}  // namespace peerlane::transfer
