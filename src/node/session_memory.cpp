// Buffers, views, and their bytes.
#include <algorithm>

#include "node/session.hpp"

namespace peerlane::node {

void Session::allocate(Decoder& in) {
  const Device& device = device_in(in);
  std::uint64_t bytes = 0;
  AllocateOptions options;
  in(bytes, options.persistent, options.pinned);
  answer_with(handles_.allocate(request_.serial, device, bytes, options, responses_.account));
}

void Session::answer_with(const Buffer& buffer) {
  const detail::View view = detail::Handles::view(buffer);
  answer(client::encoded(view.memory->device, view.extent.begin, buffer.size(),
                         view.memory->in_place));
}

void Session::make_view(Decoder& in) {
  handles_.check_room();
  Buffer view;
  if (request_.type == client::Type::concat) {
    view = concat(buffers_in(in));
  } else if (const Buffer parent = buffer_in(in); request_.type == client::Type::blocks) {
    const std::uint64_t block_bytes = in.next();
    view = parent.blocks(block_bytes, in.next<std::vector<std::uint64_t>>());
  } else {
    std::vector<std::uint64_t> shape;
    std::vector<std::int64_t> strides;
    std::uint64_t element_bytes = 0;
    std::uint64_t origin = 0;
    in(shape, strides, element_bytes, origin);
    view = parent.strided(shape, strides, element_bytes, origin);
  }
  answer(client::encoded(handles_.add(request_.serial, view).size()));
}

void Session::write(Decoder& in) {
  const Device& device = device_in(in);
  const std::vector<Buffer> parts = buffers_in(in);
  std::vector<detail::View> views;
  views.reserve(parts.size());
  std::uint64_t total = 0;
  for (const Buffer& part : parts) {
    views.push_back(detail::Handles::view(part, device));
    total = std::min(total + part.size(), std::uint64_t{1} << 63);
  }
  if (total != unread_bulk_ || total >> 63 != 0)
    raise(Errc::size_mismatch, "{} bytes were given for buffers of {}; slice them to one size",
          unread_bulk_, total);

  // The socket is read straight into pinned memory. If that fails, so does the write, which marks
  // its bytes.
  const runtime::ByteSource source = [&](std::span<std::byte> place) {
    is_writing_ = true;
    fatal_ = attempt([&] { pipe_->read(place); });
    is_writing_ = false;
    if (fatal_) raise(Errc::peer_lost, "its client was lost before all its bytes had come");
    unread_bulk_ -= place.size();
  };
  submit(Result::nothing, [&] {
    return detail::Ticket(node_.hosting, node_.hosting->write_from(device.index(), views, source));
  });
}

void Session::read(Decoder& in) {
  const Device& device = device_in(in);
  const std::vector<Buffer> parts = buffers_in(in);
  std::vector<detail::View> views;
  views.reserve(parts.size());
  for (const Buffer& part : parts) views.push_back(detail::Handles::view(part, device));
  submit(Result::nothing, [&] {
    return detail::Ticket(node_.hosting,
                          node_.hosting->read_streaming(device.index(), views,
                                                        responses_.stream_as(request_.serial)));
  });
}

void Session::fill(Decoder& in) {
  const Buffer to = buffer_in(in);
  const auto pattern = in.next<std::string_view>();
  submit(Result::nothing, [&] { return to.device().fill(to, std::as_bytes(std::span(pattern))); });
}

}  // namespace peerlane::node
