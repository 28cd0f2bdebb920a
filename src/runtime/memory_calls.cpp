#include "runtime/memory_calls.hpp"

#include "base/log.hpp"
#include "memory/host_copy.hpp"
#include "runtime/streaming_read_operation.hpp"

namespace peerlane::runtime {

void MemoryCalls::add_part(HostCopyOperation& operation, View view) const {
  touch(operation, view, operation.work == Work::download, operation.work == Work::upload,
        view_pieces_);
  operation.add({.view = view.selection(), .pinned = memory_of(view).region.reach.is_pinned});
  operation.device.server.copier.prepare(operation.parts.back().view);
}

void MemoryCalls::give_block(HostCopyOperation& operation) {
  memory::HostBlock block = host_block(scheduler_, operation.device, operation.block_bytes);
  operation.block = std::move(block.data);
  if (!block.pinned) operation.starts = Start::when_finished;
  if (!block.pinned && !LocalDevice::of(operation).outgrew_pinned.test_and_set()) {
    log::warning(fmt::format(
        "a {} does not fit in limits.pinned_pool_bytes, so it and others like it are staged",
        operation.full_name()));
  }
}

/// `fill_part(index, place)` puts what is written into the block.
template <class Fill>
Operation* MemoryCalls::submit_with_block(Draft<HostCopyOperation> operation, Stream stream,
                                          Tenant* tenant, Fill fill_part) {
  Preparation preparation = scheduler_.prepare(operation->device, stream, tenant);
  attempt_step(preparation, [&] {
    give_block(*operation);
    for (std::size_t i = 0; i < operation->parts.size(); ++i)
      fill_part(i, operation->block.get() + operation->parts[i].offset);
    if (operation->work == Work::upload) operation->taken_bytes = operation->block_bytes;
  });
  return scheduler_.submit(std::move(operation), std::move(preparation));
}

Operation* MemoryCalls::write(DeviceState& device, std::span<const detail::Written> parts,
                              Stream stream) {
  auto operation = store_.make<HostCopyOperation>(device, Work::upload);
  for (const detail::Written& part : parts) add_part(*operation, part.to);
  if (parts.size() > 1) check_disjoint(*operation);
  return submit_with_block(std::move(operation), stream, nullptr,
                           [&](std::size_t part, std::byte* place) {
                             memory::copy_in_parallel(place, parts[part].bytes);
                           });
}

Operation* MemoryCalls::write_from(DeviceState& device, std::span<const View> parts,
                                   const ByteSource& source, Tenant* tenant) {
  auto whole = store_.make<HostCopyOperation>(device, Work::upload);
  for (const View& part : parts) add_part(*whole, part);
  if (parts.size() > 1) check_disjoint(*whole);
  if (whole->size() <= StreamingWrite::chunk_bytes) {
    return submit_with_block(std::move(whole), {}, tenant, [&](std::size_t part, std::byte* place) {
      source({place, parts[part].extent.size()});
    });
  }

  auto draft = store_.make<StreamingWrite>(device, whole->size());
  for (const View& part : parts) touch(*draft, part, false, true, view_pieces_);
  StreamingWrite& write = *draft;
  scheduler_.submit(std::move(draft), scheduler_.prepare(device, {}, tenant));
  scheduler_.end_input(write, attempt([&] {
                         feed(write, {whole->parts.data(), parts.size()}, source);
                       }));
  write.end();
  return &write;
}

void MemoryCalls::feed(StreamingWrite& write, std::span<const HostCopyOperation::Part> parts,
                       const ByteSource& source) {
  std::uint64_t done = 0;  // Of the first of `parts`.
  for (std::uint64_t left = write.size(); left > 0;) {
    const std::uint64_t bytes = std::min(left, StreamingWrite::chunk_bytes);
    if (const Failure failure = scheduler_.admit_input(write, bytes)) raise(failure);
    // A trim would wait for running kernels.
    StreamingWrite::Chunk chunk{
        memory::allocate_host_block(write.device.server.pinned, bytes, [] { return false; }), {}};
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

Operation* MemoryCalls::read(DeviceState& device, std::span<const View> parts, Stream stream) {
  auto operation = store_.make<HostCopyOperation>(device, Work::download);
  for (const View& part : parts) add_part(*operation, part);
  return submit_with_block(std::move(operation), stream, nullptr, [](std::size_t, std::byte*) {});
}

Operation* MemoryCalls::read_into(View from, std::byte* to, Stream stream) {
  DeviceState& device = memory_of(from).state;
  auto operation = draft_read(from);
  operation->block = {std::shared_ptr<void>(), to};
  if (!device.context->is_host()) operation->starts = Start::when_finished;
  return scheduler_.submit(std::move(operation), scheduler_.prepare(device, stream, nullptr));
}

Operation* MemoryCalls::read_streaming(DeviceState& device, std::span<const View> parts,
                                       std::function<void(StreamingRead&)> opened, Tenant* tenant) {
  auto operation = store_.make<StreamingReadOperation>(device, std::move(opened));
  for (const View& part : parts) {
    touch(*operation, part, true, false, view_pieces_);
    operation->parts.push_back(
        {.view = part.selection(), .pinned = memory_of(part).region.reach.is_pinned});
    HostCopyOperation::check(device, operation->parts.back());
    device.server.copier.prepare(operation->parts.back().view);
  }
  return scheduler_.submit(std::move(operation), scheduler_.prepare(device, {}, tenant));
}

Draft<HostCopyOperation> MemoryCalls::draft_read(View from) {
  auto read = store_.make<HostCopyOperation>(memory_of(from).state, Work::download);
  add_part(*read, from);
  return read;
}

Operation* MemoryCalls::fill(View to, std::span<const std::byte> pattern, Stream stream,
                             Tenant* tenant) {
  const auto repeat = [&](std::byte* place, std::uint64_t bytes) {
    for (std::uint64_t at = 0; at < bytes; ++at) place[at] = pattern[at & (pattern.size() - 1)];
  };
  const LocalMemory& memory = memory_of(to);
  if (memory.region.reach.is_pinned ||
      (to.layout != nullptr && memory.state.server.copier.without_kernels() != nullptr)) {
    auto operation = store_.make<HostCopyOperation>(memory.state, Work::upload);
    operation->name = "fill";
    add_part(*operation, to);
    return submit_with_block(
        std::move(operation), stream, tenant,
        [&](std::size_t, std::byte* place) { repeat(place, to.extent.size()); });
  }
  auto operation = store_.make<FillOperation>(memory.state, to.selection());
  if (to.layout != nullptr &&
      memory.state.server.copier.is_throttled()) {  // Every later copy kernel waits for it.
    operation->work = Work::copy + static_cast<std::uint32_t>(memory.state.index);
    operation->waits_on_host = true;
  }
  repeat(reinterpret_cast<std::byte*>(&operation->pattern), sizeof operation->pattern);
  touch(*operation, to, false, true, view_pieces_);
  memory.state.server.copier.prepare(operation->view);
  return scheduler_.submit(std::move(operation), scheduler_.prepare(memory.state, stream, tenant));
}

Operation* MemoryCalls::observe(View view, Stream stream) {
  DeviceState& device = memory_of(view).state;
  auto operation = store_.make<FillOperation>(device, Selection{});
  touch(*operation, view, true, false, view_pieces_);
  return scheduler_.submit(std::move(operation), scheduler_.prepare(device, stream, nullptr));
}

}  // namespace peerlane::runtime
