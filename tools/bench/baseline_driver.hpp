// What the baselines on the bare driver share.
#pragma once

#include <optional>

#include "backend/cuda/fence.hpp"
#include "backend/cuda/nvrtc.hpp"
#include "backend/cuda/stream.hpp"
#include "tools/bench/baseline.hpp"

namespace peerlane::bench {

template <class Value>
Value attribute_of(const Buffer& buffer, CUpointer_attribute name) {
  Value value{};
  void* place = &value;
  PEERLANE_CU(cuPointerGetAttributes, 1, &name, &place, address_of(buffer.address()));
  return value;
}

/// Of the buffer's device. The driver cannot tell: pool memory belongs to no context.
CUcontext context_of(const Buffer& buffer);

/// Orders a copy after its producer's stream, and its consumer's stream after the copy. Its calls
/// need `from` to be current.
struct Fences {
  Fences(const Buffer& sent, const Buffer& received)
      : source(address_of(sent.address())),
        target(address_of(received.address())),
        from(context_of(sent)),
        to(context_of(received)) {
    const backend::cuda::Scope scope(from);
    ready = backend::cuda::EventPool::create(from);
    done = backend::cuda::EventPool::create(from);
  }

  template <class Copy>
  void around(Copy copy) const {
    PEERLANE_CU(cuEventRecord, ready.get(), producer.get());
    PEERLANE_CU(cuStreamWaitEvent, copier.get(), ready.get(), 0);
    copy(copier.get());
    PEERLANE_CU(cuEventRecord, done.get(), copier.get());
    std::optional<backend::cuda::Scope> consumers;
    if (from != to) consumers.emplace(to);
    PEERLANE_CU(cuStreamWaitEvent, consumer.get(), done.get(), 0);
  }

  /// The earliest moment at which the host can know; the consumer's stream would tell later.
  void wait() const { PEERLANE_CU(cuEventSynchronize, done.get()); }

  Address source;
  Address target;
  CUcontext from;
  CUcontext to;
  backend::cuda::OwnedStream producer = backend::cuda::create_stream(from);
  backend::cuda::OwnedStream copier = backend::cuda::create_stream(from);
  backend::cuda::OwnedStream consumer = backend::cuda::create_stream(to);
  backend::cuda::OwnedEvent ready;
  backend::cuda::OwnedEvent done;
};

/// A kernel in the context of a buffer, which is current.
struct BareKernel {
  BareKernel(const KernelSource& source, const Buffer& beside) {
    const backend::Image image =
        backend::cuda::compile({source, {source.entry}}, beside.device().info().architecture,
                               backend::cuda::driver().version);
    CUmodule loaded = nullptr;
    PEERLANE_CU(cuModuleLoadDataEx, &loaded, image.code.data(), 0, nullptr, nullptr);
    module = {context_of(beside), loaded};
    PEERLANE_CU(cuModuleGetFunction, &function, loaded, image.entries[0].symbol.c_str());
  }

  backend::cuda::OwnedModule module;
  CUfunction function = nullptr;
};

}  // namespace peerlane::bench
