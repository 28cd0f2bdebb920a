#include <peerlane/buffer.hpp>

#include "api/handles.hpp"

namespace peerlane {

using detail::Handles;
using detail::named;

Device Buffer::device() const {
  return named("device", [&] {
    const detail::Memory& memory = *Handles::view(*this).memory;
    return Handles::device(memory.service, memory.device);
  });
}

void* Buffer::address() const noexcept {
  if (layout_) return pointer_to(layout_->first_rows({offset_, offset_ + 1}).begin);
  return memory_ ? pointer_to(memory_->address + offset_) : nullptr;
}

Buffer Buffer::slice(std::uint64_t offset, std::uint64_t bytes) const {
  if (offset > size() || bytes > size() - offset) {
    raise(Errc::invalid_argument,
          "slice: {} bytes from offset {} do not fit in a buffer of {}; keep offset + bytes within "
          "size()",
          bytes, offset, size());
  }
  Buffer part = *this;
  part.offset_ += offset;
  part.size_ = bytes;
  if (layout_ &&
      (bytes == 0 || layout_->first_rows({part.offset_, part.offset_ + bytes}).width == bytes)) {
    part.offset_ = address_of(part.address()) - memory_->address;  // It lies within one run.
    part.layout_.reset();
  }
  return part;
}

Buffer Buffer::strided(const std::vector<std::uint64_t>& shape,
                       const std::vector<std::int64_t>& byte_strides, std::uint64_t element_bytes,
                       std::uint64_t origin) const {
  return named("strided", [&] {
    const Extent parent = Handles::view(*this).extent;
    if (!contiguous())
      raise(Errc::invalid_argument, "the buffer is strided itself; make the view of its parent");
    auto layout =
        std::make_shared<const detail::Layout>(parent, shape, byte_strides, element_bytes, origin);
    if (layout->run_bytes() == layout->size())
      return slice(layout->bounds().begin - parent.begin, layout->size());
    Buffer view = Handles::buffer(memory_, layout->size());
    view.layout_ = std::move(layout);
    return view;
  });
}

std::span<std::byte> Buffer::in_place() const {
  return named("in_place", [&] {
    if (!Handles::view(*this).memory->in_place || !contiguous()) {
      raise(Errc::invalid_argument,
            "the buffer is strided, or in a GPU's memory; read it, or allocate it with `.pinned = "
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
