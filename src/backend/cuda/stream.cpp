#include "backend/cuda/stream.hpp"

#include <algorithm>
#include <bit>

#include "backend/cuda/context.hpp"
#include "backend/cuda/function.hpp"

namespace peerlane::backend::cuda {
namespace {

struct TimedEvent final : Timestamp {
  explicit TimedEvent(OwnedEvent timed) : event(std::move(timed)) {}

  [[nodiscard]] std::chrono::nanoseconds since(const Timestamp& start) const override {
    float milliseconds = 0;
    PEERLANE_CU(cuEventElapsedTime, &milliseconds,
                static_cast<const TimedEvent&>(start).event.get(), event.get());
    return std::chrono::round<std::chrono::nanoseconds>(
        std::chrono::duration<double, std::milli>(milliseconds));
  }

  OwnedEvent event;
};

CUcontext handle_of(const Context* context) {
  return static_cast<const CudaContext*>(context)->handle();
}

template <class Description>
Description describe(const Box& box, Ends ends) {
  const auto height = [](const Rows& rows) {
    return rows.planes > 1 ? rows.plane_pitch / rows.pitch : rows.count;
  };
  Description copy{};
  // Of each side, the type picks one address.
  copy.srcMemoryType = ends.from == nullptr ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  copy.srcHost = pointer_to(box.from.begin);
  copy.srcDevice = box.from.begin;
  copy.srcPitch = box.from.pitch;
  copy.srcHeight = height(box.from);
  copy.dstMemoryType = ends.to == nullptr ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  copy.dstHost = pointer_to(box.to.begin);
  copy.dstDevice = box.to.begin;
  copy.dstPitch = box.to.pitch;
  copy.dstHeight = height(box.to);
  copy.WidthInBytes = box.to.width;
  copy.Height = box.to.count;
  copy.Depth = box.to.planes;
  return copy;
}

/// The pattern as it goes on after `bytes` bytes.
std::uint64_t advanced(std::uint64_t pattern, std::uint64_t bytes) {
  return std::rotr(pattern, static_cast<int>(bytes % 8 * 8));
}

}  // namespace

OwnedStream create_stream(CUcontext context, bool is_urgent) {
  const Scope scope(context);
  CUstream stream = nullptr;
  if (is_urgent) {
    // The driver takes a priority beyond its range for the highest.
    PEERLANE_CU(cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, -100);
  } else {
    PEERLANE_CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  }
  return {context, stream};
}

void CudaStream::wait(const FencePtr& fence) {
  const auto& event = static_cast<const EventFence&>(*fence);
  if (attempt([&] {
        const Scope scope(context_);
        event.hold_back(stream_);
      })) {
    event.block();
  }
}

FencePtr CudaStream::record() {
  ++fences_;
  try {
    const Scope scope(context_);
    OwnedEvent event = events_.take(context_);
    PEERLANE_CU(cuEventRecord, event.get(), stream_);
    return std::make_shared<EventFence>(address_of(this), fences_, std::move(event), &events_);
  } catch (const Error&) {
    CUresult result = CUDA_SUCCESS;
    in_scope_if_possible(nullptr, [&] { result = driver().cuStreamSynchronize(stream_); });
    return std::make_shared<EventFence>(
        address_of(this), fences_,
        result == CUDA_SUCCESS ? Failure{} : lost(result, "cuStreamSynchronize"));
  }
}

void CudaStream::copy(Address to, Extent from, Ends ends) {
  const Scope scope(context_);
  if (ends.from == nullptr) {
    PEERLANE_CU(cuMemcpyHtoDAsync, to, pointer_to(from.begin), from.size(), stream_);
  } else if (ends.to == nullptr) {
    PEERLANE_CU(cuMemcpyDtoHAsync, pointer_to(to), from.begin, from.size(), stream_);
  } else if (ends.to == ends.from) {
    PEERLANE_CU(cuMemcpyDtoDAsync, to, from.begin, from.size(), stream_);
  } else {
    PEERLANE_CU(cuMemcpyPeerAsync, to, handle_of(ends.to), from.begin, context_, from.size(),
                stream_);
  }
}

void CudaStream::copy(const Box& box, Ends ends) {
  const Scope scope(context_);
  if (box.to.count > 1) {
    CUresult result = CUDA_SUCCESS;
    if (ends.to != nullptr && ends.from != nullptr && ends.to != ends.from) {
      auto copy = describe<CUDA_MEMCPY3D_PEER>(box, ends);
      copy.dstContext = handle_of(ends.to);
      copy.srcContext = context_;
      result = driver().cuMemcpy3DPeerAsync(&copy, stream_);
    } else {
      const auto copy = describe<CUDA_MEMCPY3D>(box, ends);
      result = driver().cuMemcpy3DAsync(&copy, stream_);
    }
    // It is documented to refuse some pitches, and then each row goes by itself.
    if (result == CUDA_SUCCESS) return;
  }
  box.for_each_row([&](Address to, Address from, std::uint64_t bytes) {
    copy(to, {from, from + bytes}, ends);
  });
}

// The driver's memsets need alignment, so the ragged ends of a view are set byte by byte.
void CudaStream::fill(Extent to, std::uint64_t pattern) {
  const Scope scope(context_);
  unsigned period = 1;
  while (advanced(pattern, period) != pattern) period *= 2;
  const Address first = std::min(round_up(to.begin, period), to.end);
  const Extent body{first, first + (to.end - first) / period * period};
  if (!body.empty()) fill_aligned(body, advanced(pattern, first - to.begin), period);
  for (const Extent ragged : {Extent{to.begin, body.begin}, Extent{body.end, to.end}}) {
    for (Address at = ragged.begin; at < ragged.end; ++at) {
      fill_aligned({at, at + 1}, advanced(pattern, at - to.begin), 1);
    }
  }
}

void CudaStream::fill_aligned(Extent to, std::uint64_t pattern, unsigned period) {
  CUstream stream = stream_;
  const auto low = static_cast<std::uint32_t>(pattern);
  if (period == 1) {
    PEERLANE_CU(cuMemsetD8Async, to.begin, static_cast<std::uint8_t>(low), to.size(), stream);
  } else if (period == 2) {
    PEERLANE_CU(cuMemsetD16Async, to.begin, static_cast<std::uint16_t>(low), to.size() / 2, stream);
  } else if (period == 4) {
    PEERLANE_CU(cuMemsetD32Async, to.begin, low, to.size() / 4, stream);
  } else {
    // There is no 64-bit memset, and a strided one is slow: set a seed, then double it by copies.
    std::uint64_t done = std::min<std::uint64_t>(to.size(), 256 << 10);
    const auto high = static_cast<std::uint32_t>(pattern >> 32);
    PEERLANE_CU(cuMemsetD2D32Async, to.begin, 8, low, 1, done / 8, stream);
    PEERLANE_CU(cuMemsetD2D32Async, to.begin + 4, 8, high, 1, done / 8, stream);
    for (; done < to.size(); done *= 2) {
      PEERLANE_CU(cuMemcpyDtoDAsync, to.begin + done, to.begin, std::min(done, to.size() - done),
                  stream);
    }
  }
}

void CudaStream::launch(const Launch& launch) {
  const Scope scope(context_);
  const DriverLaunch prepared(launch);
  const CUDA_KERNEL_NODE_PARAMS& node = prepared.node;
  if (!launch.geometry.plain()) {
    const DriverConfig extended(launch.geometry, stream_);
    PEERLANE_CU(cuLaunchKernelEx, &extended.config, node.func, nullptr, node.extra);
    return;
  }
  PEERLANE_CU(cuLaunchKernel, node.func, node.gridDimX, node.gridDimY, node.gridDimZ,
              node.blockDimX, node.blockDimY, node.blockDimZ, node.sharedMemBytes, stream_, nullptr,
              node.extra);
}

std::shared_ptr<const Timestamp> CudaStream::stamp() {
  const Scope scope(context_);
  CUevent event = nullptr;
  PEERLANE_CU(cuEventCreate, &event, CU_EVENT_DEFAULT);
  auto reading = std::make_shared<const TimedEvent>(OwnedEvent(context_, event));
  PEERLANE_CU(cuEventRecord, event, stream_);
  return reading;
}

void CudaStream::write_word(Address word, std::uint32_t value) {
  const Scope scope(context_);
  PEERLANE_CU(cuStreamWriteValue32, stream_, word, value, CU_STREAM_WRITE_VALUE_DEFAULT);
}

void CudaStream::wait_for_word(Address word, std::uint32_t value) {
  const Scope scope(context_);
  PEERLANE_CU(cuStreamWaitValue32, stream_, word, value, CU_STREAM_WAIT_VALUE_GEQ);
}

bool CudaStream::is_idle() {
  const Scope scope(context_);
  return driver().cuStreamQuery(stream_) == CUDA_SUCCESS;
}

bool CudaStream::launch_chain(std::span<const Launch, chain_length> launches) {
  const auto chains = [](const Launch& launch) {
    // Attributes belong to a node, and a rewrite leaves them as they were.
    return launch.geometry.plain() && static_cast<const CudaFunction*>(launch.function)->chains();
  };
  return std::all_of(launches.begin(), launches.end(), chains) && !attempt([&] {
           const Scope scope(context_);
           if (!chain_) chain_.emplace(context_, launches);
           chain_->rewrite(launches);
           chain_->launch(*this);
         });
}

}  // namespace peerlane::backend::cuda
