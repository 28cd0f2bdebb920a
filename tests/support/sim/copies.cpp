// Copies and memsets.
#include <atomic>
#include <cmath>
#include <cstring>

#include "tests/support/sim/machine.hpp"

namespace sim {
namespace {

using peerlane::Address;
using peerlane::address_of;
using peerlane::Extent;
using peerlane::pointer_to;

/// The real driver would go on, silently, through the host or through a pageable copy that blocks.
void require(const Call& call, CUcontext context, Extent extent, bool pinned) {
  if (extent.empty()) call.violate("an empty copy");
  if (!reachable(context, extent)) call.violate("memory that the stream's context cannot reach");
  if (allocation_at(extent.begin)->is_on_host() != pinned) {
    call.violate("host memory in place of device memory, or the reverse");
  }
}

bool is_dropped(CUcontext context, Address to, Address from) {
  return !machine().config.copies_bypass_peer_access &&
         (link_is_broken(context, to) || link_is_broken(context, from));
}

std::chrono::nanoseconds made_up_time(int gpu, Address to, Address from, std::size_t bytes) {
  const Config& config = machine().config;
  double speed = config.bus_speed;
  for (const Allocation* end : {allocation_at(to), allocation_at(from)}) {
    const auto found = config.peer_speeds.find({gpu, end->gpu});
    if (!end->is_on_host() && found != config.peer_speeds.end()) speed = found->second;
  }
  return std::chrono::nanoseconds(std::llround(static_cast<double>(bytes) / speed));
}

void enqueue_copy(Call& call, CUstream handle, Address to, bool to_host, Address from,
                  bool from_host, std::size_t bytes) {
  CUstream stream = call.own_stream(handle);
  const Extent target{to, to + bytes};
  const Extent source{from, from + bytes};
  require(call, stream->context, target, to_host);
  require(call, stream->context, source, from_host);
  if (target.overlaps(source)) call.violate("a copy onto itself");
  stream->made_up_time += made_up_time(stream->context->gpu, to, from, bytes);
  const bool dropped = is_dropped(stream->context, to, from);
  if (dropped && call.m.config.lies_hang) enqueue(call, stream, {.wait = call.m.hangs_ended});
  enqueue(call, stream, {.work = [=, context = stream->context] {
            if (const Lock lock(machine().mutex);
                !reachable(context, target) || !reachable(context, source)) {
              machine().violations.emplace_back("memory was freed under a queued copy");
              return CUDA_ERROR_ILLEGAL_ADDRESS;
            }
            if (dropped) return CUDA_SUCCESS;
            // The host may be polling a word.
            if (std::uint32_t word = 0; bytes == sizeof word && to % sizeof word == 0) {
              std::memcpy(&word, pointer_to(from), sizeof word);
              std::atomic_ref(*static_cast<std::uint32_t*>(pointer_to(to))) = word;
            } else {
              std::memcpy(pointer_to(to), pointer_to(from), bytes);
            }
            return CUDA_SUCCESS;
          }});
}

void copy(Call& call, CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  enqueue_copy(call, stream, to, false, from, false, bytes);
}

void require_owners(Call& call, Address to, CUcontext to_context, Address from,
                    CUcontext from_context) {
  const auto belongs = [](Address address, CUcontext context) {
    return allocation_at(address) != nullptr && allocation_at(address)->gpu == context->gpu;
  };
  if (!belongs(to, call.live(call.m.contexts, to_context)) ||
      !belongs(from, call.live(call.m.contexts, from_context))) {
    call.violate("memory of another context than the one named");
  }
}

void copy_peer(Call& call, CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
               CUcontext from_context, std::size_t bytes, CUstream stream) {
  call.illegal_in(call.stream(stream)->capture);
  require_owners(call, to, to_context, from, from_context);
  copy(call, to, from, bytes, stream);
}

void upload(Call& call, CUdeviceptr to, const void* from, std::size_t bytes, CUstream stream) {
  if (allocation_at(address_of(from)) != nullptr)
    return enqueue_copy(call, stream, to, false, address_of(from), true, bytes);
  // From pageable memory it blocks, which an application may do and a server may not.
  call.illegal_in(call.stream(stream)->capture);
  call.synchronise(call.own_stream(stream)->context, false);
  require(call, call.context(), {to, to + bytes}, false);
  std::memcpy(pointer_to(to), from, bytes);
}

void download(Call& call, void* to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  enqueue_copy(call, stream, address_of(to), true, from, false, bytes);
}

template <class Description>
void copy_box(Call& call, const Description* box, CUstream handle) {
  CUstream stream = call.own_stream(handle);
  const Description copy = *box;
  const auto side = [&](bool on_host, Address begin, std::size_t pitch, std::size_t height) {
    if (pitch < copy.WidthInBytes || pitch >> 31 != 0 || height < copy.Height)
      call.violate("a pitch or a height out of range");
    const peerlane::Rows rows{begin,       copy.WidthInBytes, pitch,
                              copy.Height, pitch * height,    copy.Depth};
    require(call, stream->context, {begin, rows.row(rows.planes - 1, rows.count - 1) + rows.width},
            on_host);
    return rows;
  };
  const bool to_host = copy.dstMemoryType == CU_MEMORYTYPE_HOST;
  const bool from_host = copy.srcMemoryType == CU_MEMORYTYPE_HOST;
  const peerlane::Box rows{side(to_host, to_host ? address_of(copy.dstHost) : copy.dstDevice,
                                copy.dstPitch, copy.dstHeight),
                           side(from_host, from_host ? address_of(copy.srcHost) : copy.srcDevice,
                                copy.srcPitch, copy.srcHeight)};
  enqueue(call, stream,
          {.work = [rows, dropped = is_dropped(stream->context, rows.to.begin, rows.from.begin)] {
            if (!dropped) copy_on_host(rows);
            return CUDA_SUCCESS;
          }});
}

void copy_rows(Call& call, const CUDA_MEMCPY2D* rows, CUstream stream) {
  CUDA_MEMCPY3D box{};
  box.srcMemoryType = box.dstMemoryType = CU_MEMORYTYPE_DEVICE;
  box.srcDevice = rows->srcDevice;
  box.srcPitch = rows->srcPitch;
  box.dstDevice = rows->dstDevice;
  box.dstPitch = rows->dstPitch;
  box.WidthInBytes = rows->WidthInBytes;
  box.srcHeight = box.dstHeight = box.Height = rows->Height;
  box.Depth = 1;
  copy_box(call, &box, stream);
}

void copy_box_to_peer(Call& call, const CUDA_MEMCPY3D_PEER* box, CUstream stream) {
  call.illegal_in(call.stream(stream)->capture);
  require_owners(call, box->dstDevice, box->dstContext, box->srcDevice, box->srcContext);
  copy_box(call, box, stream);
}

template <class T>
void set_rows(Call& call, CUdeviceptr to, std::size_t pitch, T value, std::size_t width,
              std::size_t height, CUstream handle) {
  CUstream stream = call.own_stream(handle);
  if (to % sizeof value != 0 || pitch % sizeof value != 0) call.violate("a misaligned memset");
  require(call, stream->context, {to, to + (height - 1) * pitch + width * sizeof value}, false);
  enqueue(call, stream, {.work = [=] {
            for (std::size_t row = 0; row < height; ++row) {
              std::fill_n(static_cast<T*>(pointer_to(to + row * pitch)), width, value);
            }
            return CUDA_SUCCESS;
          }});
}

template <class T>
void set(Call& call, CUdeviceptr to, T value, std::size_t count, CUstream stream) {
  set_rows(call, to, 0, value, count, 1, stream);
}

}  // namespace

EntryPoints copy_entry_points() {
  return {SIM_EXPORT(cuMemcpyDtoDAsync, 3020, copy),
          SIM_EXPORT(cuMemcpyPeerAsync, 4000, copy_peer),
          SIM_EXPORT(cuMemcpyHtoDAsync, 3020, upload),
          SIM_EXPORT(cuMemcpyDtoHAsync, 3020, download),
          SIM_EXPORT(cuMemcpy2DAsync, 3020, copy_rows),
          SIM_EXPORT(cuMemcpy3DAsync, 3020, copy_box<CUDA_MEMCPY3D>),
          SIM_EXPORT(cuMemcpy3DPeerAsync, 4000, copy_box_to_peer),
          SIM_EXPORT(cuMemsetD8Async, 3020, set<unsigned char>),
          SIM_EXPORT(cuMemsetD16Async, 3020, set<unsigned short>),
          SIM_EXPORT(cuMemsetD32Async, 3020, set<unsigned>),
          SIM_EXPORT(cuMemsetD2D32Async, 3020, set_rows<unsigned>)};
}

}  // namespace sim
