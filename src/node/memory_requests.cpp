// Buffers, views, and their bytes.
#include <algorithm>

#include "node/request.hpp"

namespace peerlane::node {
namespace {

void answer_with(const Request& request, const Buffer& buffer) {
  const detail::View view = detail::Handles::view(buffer);
  request.answer(client::encoded(view.memory->device, view.extent.begin, buffer.size(),
                                 view.memory->in_place));
}

std::vector<Buffer> buffers_in(Request& request) {
  std::vector<Buffer> buffers;
  for (std::size_t left = request.in.count(); left > 0; --left) buffers.push_back(request.buffer());
  return buffers;
}

}  // namespace

void serve_allocate(Request& request) {
  const Device& device = request.device();
  std::uint64_t bytes = 0;
  AllocateOptions options;
  request.in(bytes, options.persistent, options.pinned);
  answer_with(request, request.handles.allocate(request.header.serial, device, bytes, options,
                                                request.responses.account));
}

void serve_open(Request& request) {
  answer_with(request, request.handles.add(request.header.serial,
                                           request.node.runtime.open(request.text())));
}

void serve_view(Request& request) {
  request.handles.check_room();
  Buffer view;
  if (request.header.type == client::Type::concat) {
    view = concat(buffers_in(request));
  } else if (const Buffer parent = request.buffer(); request.header.type == client::Type::blocks) {
    const std::uint64_t block_bytes = request.in.next();
    view = parent.blocks(block_bytes, request.in.next<std::vector<std::uint64_t>>());
  } else {
    std::vector<std::uint64_t> shape;
    std::vector<std::int64_t> strides;
    std::uint64_t element_bytes = 0;
    std::uint64_t origin = 0;
    request.in(shape, strides, element_bytes, origin);
    view = parent.strided(shape, strides, element_bytes, origin);
  }
  request.answer(client::encoded(request.handles.add(request.header.serial, view).size()));
}

void serve_write(Request& request) {
  const Device& device = request.device();
  const std::vector<Buffer> parts = buffers_in(request);
  std::vector<detail::View> views;
  views.reserve(parts.size());
  std::uint64_t total = 0;
  for (const Buffer& part : parts) {
    views.push_back(detail::Handles::view(part, device));
    total = std::min(total + part.size(), std::uint64_t{1} << 63);
  }
  if (total != request.bulk.unread || total >> 63 != 0)
    raise(Errc::size_mismatch, "{} bytes were given for buffers of {}; slice them to one size",
          request.bulk.unread, total);

  // The socket is read straight into pinned memory. If that fails, so does the write, which marks
  // its bytes.
  const runtime::ByteSource source = [&](std::span<std::byte> place) {
    request.bulk.is_reading = true;
    request.bulk.broken = attempt([&] { request.bulk.pipe.read(place); });
    request.bulk.is_reading = false;
    if (request.bulk.broken)
      raise(Errc::peer_lost, "its client was lost before all its bytes had come");
    request.bulk.unread -= place.size();
  };
  request.submit(Request::Result::nothing, [&](detail::Tenant* tenant) {
    return detail::Ticket(request.node.hosting,
                          request.node.hosting->write_from(device.index(), views, source, tenant));
  });
}

void serve_read(Request& request) {
  const Device& device = request.device();
  const std::vector<Buffer> parts = buffers_in(request);
  std::vector<detail::View> views;
  views.reserve(parts.size());
  for (const Buffer& part : parts) views.push_back(detail::Handles::view(part, device));
  request.submit(Request::Result::nothing, [&](detail::Tenant* tenant) {
    return detail::Ticket(
        request.node.hosting,
        request.node.hosting->read_streaming(
            device.index(), views, request.responses.stream_as(request.header.serial), tenant));
  });
}

void serve_fill(Request& request) {
  const Buffer to = request.buffer();
  const auto pattern = request.text();
  request.submit(Request::Result::nothing, [&](detail::Tenant* tenant) {
    return detail::Handles::fill(to.device(), to, std::as_bytes(std::span(pattern)), {}, tenant);
  });
}

}  // namespace peerlane::node
