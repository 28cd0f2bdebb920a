// Reads, writes, fills, transfers and messages.
#include "base/log.hpp"
#include "memory/host_copy.hpp"
#include "runtime/calls.hpp"
#include "transfer/peer/frame.hpp"
#include "transfer/peer/peer_transfer.hpp"

namespace peerlane::runtime {

memory::HostBlock Calls::host_block(DeviceState& device, std::uint64_t bytes) {
  return memory::allocate_host_block(device.pinned, bytes, [&] { return scheduler_.idle(); });
}

void Calls::add_part(HostCopyOperation& operation, View view) const {
  touch(operation, view, operation.work == Work::download, operation.work == Work::upload,
        view_pieces_);
  operation.add(
      {.view = view.selection(), .pinned = memory_of(view).region.reach == backend::Reach::host});
  operation.device.copier.prepare(operation.parts.back().view);
}

void Calls::give_block(HostCopyOperation& operation) {
  memory::HostBlock block = host_block(operation.device, operation.block_bytes);
  operation.block = std::move(block.data);
  operation.staged |= !block.pinned;
  if (!block.pinned && !operation.device.outgrew_pinned.test_and_set()) {
    log::warning(fmt::format(
        "a {} does not fit in limits.pinned_pool_bytes, so it and others like it are staged",
        full_name(operation)));
  }
}

/// `fill_part(index, place)` puts what is written into the block.
template <class Fill>
Operation* Calls::submit_with_block(Draft<HostCopyOperation> operation, Stream stream,
                                    Fill fill_part) {
  Preparation preparation = gate_on(operation->device, stream);
  prepare(preparation, [&] {
    give_block(*operation);
    for (std::size_t i = 0; i < operation->parts.size(); ++i)
      fill_part(i, operation->block.get() + operation->parts[i].offset);
    if (operation->work == Work::upload) operation->taken_bytes = operation->block_bytes;
  });
  return scheduler_.submit(std::move(operation), std::move(preparation));
}

Operation* Calls::write(DeviceState& device, std::span<const detail::Written> parts,
                        Stream stream) {
  auto operation = store_.make<HostCopyOperation>(device, Work::upload);
  for (const detail::Written& part : parts) add_part(*operation, part.to);
  if (parts.size() > 1) check_disjoint(*operation);
  return submit_with_block(std::move(operation), stream, [&](std::size_t part, std::byte* place) {
    memory::copy_in_parallel(place, parts[part].bytes);
  });
}

Operation* Calls::write_from(DeviceState& device, std::span<const View> parts,
                             const ByteSource& source) {
  auto whole = store_.make<HostCopyOperation>(device, Work::upload);
  for (const View& part : parts) add_part(*whole, part);
  if (parts.size() > 1) check_disjoint(*whole);
  if (whole->size() <= StreamingWrite::chunk_bytes) {
    return submit_with_block(std::move(whole), {}, [&](std::size_t part, std::byte* place) {
      source({place, parts[part].extent.size()});
    });
  }

  auto draft = store_.make<StreamingWrite>(device, whole->size());
  for (const View& part : parts) touch(*draft, part, false, true, view_pieces_);
  StreamingWrite& write = *draft;
  scheduler_.submit(std::move(draft), gate_on(device, {}));
  scheduler_.end_input(write, attempt([&] {
                         feed(write, {whole->parts.data(), parts.size()}, source);
                       }));
  write.end();
  return &write;
}

void Calls::feed(StreamingWrite& write, std::span<const HostCopyOperation::Part> parts,
                 const ByteSource& source) {
  std::uint64_t done = 0;  // Of the first of `parts`.
  for (std::uint64_t left = write.size(); left > 0;) {
    const std::uint64_t bytes = std::min(left, StreamingWrite::chunk_bytes);
    if (const Failure failure = scheduler_.admit_input(write, bytes)) raise(failure);
    // A trim would wait for running kernels.
    StreamingWrite::Chunk chunk{
        memory::allocate_host_block(write.device.pinned, bytes, [] { return false; }), {}};
    source({chunk.block.data.get(), bytes});
    for (std::uint64_t offset = 0; offset < bytes;) {
      for (; done == parts.front().view.size(); done = 0) parts = parts.subspan(1);
      const std::uint64_t size = std::min(bytes - offset, parts.front().view.size() - done);
      chunk.parts.push_back({parts.front().view.part(done, size), offset, parts.front().pinned});
      offset += size;
      done += size;
    }
    write.add(std::move(chunk));
    left -= bytes;
  }
}

Operation* Calls::read(DeviceState& device, std::span<const View> parts, Stream stream) {
  auto operation = store_.make<HostCopyOperation>(device, Work::download);
  for (const View& part : parts) add_part(*operation, part);
  return submit_with_block(std::move(operation), stream, [](std::size_t, std::byte*) {});
}

Operation* Calls::read_into(View from, std::byte* to, Stream stream) {
  DeviceState& device = memory_of(from).state;
  auto operation = store_.make<HostCopyOperation>(device, Work::download);
  add_part(*operation, from);
  operation->block = {std::shared_ptr<void>(), to};
  operation->staged |= !device.context->is_host();
  return scheduler_.submit(std::move(operation), gate_on(device, stream));
}

Operation* Calls::read_streaming(DeviceState& device, std::span<const View> parts,
                                 std::function<void(StreamingRead&)> opened) {
  auto operation = store_.make<StreamingReadOperation>(device, std::move(opened));
  for (const View& part : parts) {
    touch(*operation, part, true, false, view_pieces_);
    operation->parts.push_back(
        {.view = part.selection(), .pinned = memory_of(part).region.reach == backend::Reach::host});
    HostCopyOperation::check(device, operation->parts.back());
    device.copier.prepare(operation->parts.back().view);
  }
  return scheduler_.submit(std::move(operation), gate_on(device, {}));
}

Operation* Calls::fill(View to, std::span<const std::byte> pattern, Stream stream) {
  const auto repeat = [&](std::byte* place, std::uint64_t bytes) {
    for (std::uint64_t at = 0; at < bytes; ++at) place[at] = pattern[at & (pattern.size() - 1)];
  };
  const LocalMemory& memory = memory_of(to);
  if (memory.region.reach == backend::Reach::host ||
      (to.layout != nullptr && memory.state.copier.without_kernels() != nullptr)) {
    auto operation = store_.make<HostCopyOperation>(memory.state, Work::upload);
    operation->name = "fill";
    add_part(*operation, to);
    return submit_with_block(std::move(operation), stream, [&](std::size_t, std::byte* place) {
      repeat(place, to.extent.size());
    });
  }
  auto operation = store_.make<FillOperation>(memory.state, to.selection());
  if (to.layout != nullptr &&
      memory.state.copier.is_throttled()) {  // Every later copy kernel waits for it.
    operation->work = Work::copy + static_cast<std::uint32_t>(memory.state.index);
    operation->waits_on_host = true;
  }
  repeat(reinterpret_cast<std::byte*>(&operation->pattern), sizeof operation->pattern);
  touch(*operation, to, false, true, view_pieces_);
  memory.state.copier.prepare(operation->view);
  return scheduler_.submit(std::move(operation), gate_on(memory.state, stream));
}

Operation* Calls::observe(View view, Stream stream) {
  DeviceState& device = memory_of(view).state;
  auto operation = store_.make<FillOperation>(device, Selection{});
  touch(*operation, view, true, false, view_pieces_);
  return scheduler_.submit(std::move(operation), gate_on(device, stream));
}

template <class Kind>
Draft<Kind> Calls::make_half(Side side, std::uint64_t id, View view,
                             const TransferOptions& options) {
  const LocalMemory& memory = memory_of(view);
  auto half = store_.make<Kind>(memory.state, side, id,
                                view.layout != nullptr ? reach_of(view) : memory.region.reach,
                                view.selection(), options);
  touch(*half, view, side == Side::send, side == Side::receive, view_pieces_);
  if (view.manifest != nullptr) half->manifest = *view.manifest;
  if (view.layout != nullptr) memory.state.copier.prepare(half->view);
  return half;
}

Operation* Calls::transfer(Side side, std::uint64_t id, View view, const TransferOptions& options) {
  return scheduler_.submit_half(make_half(side, id, view, options),
                                gate_on(memory_of(view).state, options.stream));
}

Operation* Calls::transfer_with_peer(Side side, std::uint64_t id, View view,
                                     const TransferOptions& options) {
  auto half = make_half<scheduler::RemoteOperation>(side, id, view, options);
  half->peer_transfer->manifest = std::move(half->manifest);
  if (side == Side::send) half->peer_transfer->segments = segments_of(view);
  Preparation preparation = gate_on(half->device, options.stream);
  if (!preparation.failure) preparation.failure = half->plan_packing(*half);
  return scheduler_.submit_remote(std::move(half), std::move(preparation));
}

Operation* Calls::message(DeviceState& any, Side side, std::uint64_t id,
                          std::span<const std::byte> bytes, const MessageOptions& options) {
  if (bytes.size() > transfer::Frame::longest_message)
    raise(Errc::resource_limit, "it has {} bytes, and a message may have {}; use send() for more",
          bytes.size(), transfer::Frame::longest_message);
  auto half = store_.make<scheduler::RemoteOperation>(
      any, side, id, backend::Reach::host, Selection{},
      TransferOptions{.peer = options.peer, .timeout = options.timeout});
  half->is_message = half->peer_transfer->is_message = true;
  half->message_bytes = bytes.size();
  half->peer_transfer->message.assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  return scheduler_.submit_remote(std::move(half), gate_on(any, {}));
}

Operation* Calls::copy(View from, View to, const TransferOptions& options) {
  DeviceState& source = memory_of(from).state;
  DeviceState& gated = source.context->is_host() ? memory_of(to).state : source;
  return scheduler_.submit_pair(make_half(Side::send, 0, from, options),
                                make_half(Side::receive, 0, to, options),
                                gate_on(gated, options.stream));
}

}  // namespace peerlane::runtime
