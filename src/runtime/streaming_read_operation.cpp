#include "runtime/streaming_read_operation.hpp"

#include <numeric>

#include "scheduler/device_state.hpp"

namespace peerlane::runtime {

std::string StreamingReadOperation::describe() const {
  return fmt::format("read of {} bytes", size());
}

std::uint64_t StreamingReadOperation::size() const {
  const std::vector<std::uint64_t> sizes = part_sizes();
  return std::reduce(sizes.begin(), sizes.end());
}

void StreamingReadOperation::drive(const device::Done& done) {
  on_finish = done;
  on_open(*this);
}

std::vector<std::uint64_t> StreamingReadOperation::part_sizes() const {
  std::vector<std::uint64_t> sizes;
  sizes.reserve(parts.size());
  for (const HostCopyOperation::Part& part : parts) sizes.push_back(part.view.size());
  return sizes;
}

void StreamingReadOperation::fetch(std::size_t part, std::uint64_t offset, std::uint64_t bytes,
                                   Fetched done) {
  memory::HostBlock block;
  if (const Failure refusal = attempt([&] {
        block = memory::allocate_host_block(device.server.pinned, bytes, [] { return false; });
      }))
    return done({}, refusal);
  const HostCopyOperation::Part piece{parts[part].view.part(offset, bytes), 0, parts[part].pinned};
  HostCopyOperation::stage(*this, {&piece, 1}, block,
                           std::bind_front(std::move(done), Bytes(block.data, bytes)));
}

}  // namespace peerlane::runtime
