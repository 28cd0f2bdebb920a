#include <peerlane/buffer.hpp>

#include "api/handles.hpp"
#include "base/views.hpp"

namespace peerlane {

using detail::Handles;
using detail::named;

Buffer Handles::buffer(std::shared_ptr<Memory> memory,
                       std::shared_ptr<const Layout::Memories> others, Selection bytes) {
  Buffer view = buffer(std::move(memory), bytes.size());
  if (bytes.size() == 0) return view;
  const Rows rows = bytes.rows_at(0);
  if (rows.width < bytes.size()) {
    view.layout_ = std::make_shared<const Layout>(std::move(bytes), std::move(others));
    return view;
  }
  const auto holds = [&](const auto& each) {
    return each->extent.contains({rows.begin, rows.begin + rows.width});
  };
  if (!holds(view.memory_)) view.memory_ = *std::find_if(others->begin(), others->end(), holds);
  view.offset_ = rows.begin - view.memory_->extent.begin;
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
  if (offset > size() || bytes > size() - offset) {
    raise(Errc::invalid_argument,
          "slice: {} bytes from offset {} do not fit in a buffer of {}; keep offset + bytes within "
          "size()",
          bytes, offset, size());
  }
  if (layout_)
    return Handles::buffer(memory_, layout_->others, layout_->selection.part(offset, bytes));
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
    return Handles::buffer(memory_, layout_ ? layout_->others : nullptr,
                           strided_view(parent, shape, byte_strides, element_bytes, origin,
                                        memory_->service->piece_limit()));
  });
}

Buffer Buffer::blocks(std::uint64_t block_bytes, std::vector<std::uint64_t> indices) const {
  return named("blocks", [&] {
    const Selection parent = Handles::view(*this).selection();
    return Handles::buffer(
        memory_, layout_ ? layout_->others : nullptr,
        blocks_view(parent, block_bytes, std::move(indices), memory_->service->piece_limit()));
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

    ViewBuilder builder(first.service->piece_limit());
    detail::Layout::Memories memories;
    const detail::Memory* previous = nullptr;
    for (const Buffer& each : views) {
      const detail::View view = Handles::view(each, device);
      if (view.memory->in_place != first.in_place)
        raise(Errc::invalid_argument, "of views 0 and {}, only one is pinned; move them separately",
              &each - views.data());
      if (view.extent.empty()) continue;
      const auto* const others = view.layout != nullptr ? view.layout->others.get() : nullptr;
      builder.add(view.selection(), others == nullptr && view.memory == previous);
      if (view.memory != previous) memories.push_back(Handles::memory(each));
      if (others != nullptr) memories.insert(memories.end(), others->begin(), others->end());
      previous = others == nullptr ? view.memory : nullptr;
    }
    if (memories.empty()) return views[0];
    std::sort(memories.begin(), memories.end());
    memories.erase(std::unique(memories.begin(), memories.end()), memories.end());
    auto own = std::move(memories.back());
    memories.pop_back();
    return Handles::buffer(
        std::move(own),
        memories.empty() ? nullptr
                         : std::make_shared<const detail::Layout::Memories>(std::move(memories)),
        std::move(builder).finish());
  });
}

std::span<std::byte> Buffer::in_place() const {
  return named("in_place", [&] {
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
    view.memory->service->clear_failure(view);
  });
}

}  // namespace peerlane
