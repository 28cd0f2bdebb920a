#include <peerlane/buffer.hpp>

#include "api/handles.hpp"
#include "views/views.hpp"

namespace peerlane {

using detail::Handles;
using detail::named;

Buffer Handles::buffer(HeldView held) {
  const std::uint64_t offset = held.layout ? 0 : held.extent.begin - held.memory->extent.begin;
  Buffer view = buffer(std::move(held.memory), held.extent.size());
  view.offset_ = offset;
  view.layout_ = std::move(held.layout);
  return view;
}

Device Buffer::device() const {
  return named("device", [&] {
    const detail::Memory& memory = *Handles::view(*this).memory;
    return Handles::device(memory.service, memory.device);
  });
}

void* Buffer::address() const noexcept {
  if (layout_) return pointer_to(layout_->selection.part(0, 1).rows_at(0).begin);
  return memory_ ? pointer_to(memory_->extent.begin + offset_) : nullptr;
}

Buffer Buffer::slice(std::uint64_t offset, std::uint64_t bytes) const {
  detail::check_slice(offset, bytes, size());
  if (layout_)
    return Handles::buffer(
        detail::hold(memory_, layout_->others, layout_->selection.part(offset, bytes)));
  Buffer part = *this;
  part.offset_ += offset;
  part.size_ = bytes;
  return part;
}

Buffer Buffer::strided(const std::vector<std::uint64_t>& shape,
                       const std::vector<std::int64_t>& byte_strides, std::uint64_t element_bytes,
                       std::uint64_t origin) const {
  return named("strided", [&] {
    const Selection parent = Handles::view(*this).selection();
    return Handles::buffer(detail::hold(memory_, layout_ ? layout_->others : nullptr,
                                        strided_view(parent, shape, byte_strides, element_bytes,
                                                     origin, memory_->service->piece_limit())));
  });
}

Buffer Buffer::blocks(std::uint64_t block_bytes, std::vector<std::uint64_t> indices) const {
  return named("blocks", [&] {
    const Selection parent = Handles::view(*this).selection();
    return Handles::buffer(detail::hold(
        memory_, layout_ ? layout_->others : nullptr,
        blocks_view(parent, block_bytes, std::move(indices), memory_->service->piece_limit())));
  });
}

Buffer Buffer::ranges(const std::vector<std::uint64_t>& offsets,
                      const std::vector<std::uint64_t>& sizes) const {
  return named("ranges", [&] {
    const Selection parent = Handles::view(*this).selection();
    return Handles::buffer(
        detail::hold(memory_, layout_ ? layout_->others : nullptr,
                     ranges_view(parent, offsets, sizes, memory_->service->piece_limit())));
  });
}

Buffer concat(std::span<const Buffer> views) {
  return named("concat", [&] {
    if (views.empty())
      raise(Errc::invalid_argument,
            "there are no views, and so no device; give one, which may be empty");
    const Device device = views[0].device();
    const detail::Memory& first = *Handles::memory(views[0]);
    if (views.size() == 1) return views[0];

    detail::Concatenation all(first.service->piece_limit());
    for (const Buffer& each : views) {
      const detail::View view = Handles::view(each, device);
      if (view.memory->in_place != first.in_place)
        raise(Errc::invalid_argument, "of views 0 and {}, only one is pinned; move them separately",
              &each - views.data());
      all.add(Handles::memory(each), view);
    }
    return all.empty() ? views[0] : Handles::buffer(std::move(all).finish());
  });
}

std::span<std::byte> Buffer::in_place() const {
  return named("in_place", [&] {
    if (!Handles::view(*this).memory->is_here())
      raise(Errc::invalid_argument, "the buffer is on a node, which is another process; read it");
    if (!Handles::view(*this).memory->in_place || !contiguous()) {
      raise(
          Errc::invalid_argument,
          "the buffer is scattered, or in a GPU's memory; read it, or allocate it with `.pinned = "
          "true`");
    }
    return std::span(static_cast<std::byte*>(address()), size_);
  });
}

void Buffer::clear_failure() const {
  named("clear_failure", [&] {
    const detail::View view = Handles::view(*this);
    detail::Recording::refused_by(*view.memory->service).clear_failure(view);
  });
}

}  // namespace peerlane
