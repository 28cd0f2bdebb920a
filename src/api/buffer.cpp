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
  return part;
}

void Buffer::clear_failure() const {
  named("clear_failure", [&] {
    const detail::View view = Handles::view(*this);
    view.memory->service->clear_failure(view);
  });
}

}  // namespace peerlane
