// Buffers, views, and their bytes.
#include <algorithm>

#include "node/session.hpp"

namespace peerlane::node {
namespace {

/// A longer write becomes several, so that it holds no more memory than the device is behind.
constexpr std::uint64_t group_bytes = std::uint64_t{4} << 20;

/// What each group's write would check of its own parts, for all of them.
void check_destination(std::vector<Buffer> parts, std::uint64_t piece_limit) {
  const auto middle = std::stable_partition(parts.begin(), parts.end(), [](const Buffer& part) {
    return detail::Handles::view(part).memory->in_place;
  });
  for (const auto& alike : {std::span(parts.begin(), middle), std::span(middle, parts.end())}) {
    if (alike.empty()) continue;
    const Buffer all = concat(alike);
    const detail::Layout* const layout = detail::Handles::view(all).layout;
    if (layout != nullptr && layout->footprint(piece_limit).named_twice)
      raise(Errc::invalid_argument,
            "the destination names a byte twice; make its strides, indices or parts disjoint");
  }
}

}  // namespace

void Session::allocate(Decoder& in) {
  const Device& device = device_in(in);
  std::uint64_t bytes = 0;
  AllocateOptions options;
  in(bytes, options.persistent, options.pinned);
  answer_with(holdings_.allocate(request_.serial, device, bytes, options));
}

void Session::answer_with(const Buffer& buffer) {
  const detail::View view = detail::Handles::view(buffer);
  answer(client::encoded(view.memory->device, view.extent.begin, buffer.size(),
                         view.memory->in_place));
}

void Session::make_view(Decoder& in) {
  holdings_.check_room();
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
  answer(client::encoded(holdings_.add(request_.serial, view).size()));
}

void Session::write(Decoder& in) {
  const Device& device = device_in(in);
  const std::vector<Buffer> parts = buffers_in(in);
  std::uint64_t total = 0;
  for (const Buffer& part : parts) {
    (void)detail::Handles::view(part, device);
    total = std::min(total + part.size(), std::uint64_t{1} << 63);
  }
  if (total != unread_bulk_ || total >> 63 != 0)
    raise(Errc::size_mismatch, "{} bytes were given for buffers of {}; slice them to one size",
          unread_bulk_, total);
  if (total <= group_bytes) {
    outlet_.expect(request_.serial, Result::nothing);
    write_group(device, parts);
    return confirm();
  }

  check_destination(parts, commons_.config.runtime.limits.view_pieces);
  outlet_.expect(request_.serial, Result::part);
  std::uint64_t groups = 0;
  ++commons_.long_writes;
  outlet_.outlasts_drain = !commons_.is_draining;
  if (!outlet_.outlasts_drain) --commons_.long_writes;
  // From here on it has an effect, and so cannot be refused.
  const Failure failure = attempt([&] {
    std::vector<Buffer> group;
    std::uint64_t room = group_bytes;
    for (const Buffer& part : parts) {
      for (std::uint64_t done = 0; done < part.size();) {
        const std::uint64_t bytes = std::min(room, part.size() - done);
        group.push_back(part.slice(std::exchange(done, done + bytes), bytes));
        total -= bytes;
        if ((room -= bytes) > 0 && total > 0) continue;
        write_group(device, std::exchange(group, {}));
        ++groups;
        room = group_bytes;
      }
    }
  });
  if (std::exchange(outlet_.outlasts_drain, false)) --commons_.long_writes;
  if (!fatal_) fatal_ = failure;
  if (!failure) outlet_.join_parts(request_.serial, groups);
  confirm();
}

// The socket is read straight into pinned memory. If that fails, so does the write, which marks its
// bytes; as do the groups after it.
void Session::write_group(const Device& device, const std::vector<Buffer>& parts) {
  std::uint64_t bytes = 0;
  const std::function<void(std::span<std::byte>)> source = [&](std::span<std::byte> place) {
    if (!fatal_) fatal_ = attempt([&] { pipe_->read(place); });
    if (fatal_) raise(Errc::peer_lost, "its client was lost before all its bytes had come");
    bytes -= place.size();
    unread_bulk_ -= place.size();
  };
  std::vector<detail::Written> written;
  for (const Buffer& part : parts) {
    written.push_back({detail::Handles::view(part), {}, &source});
    bytes += part.size();
  }
  const detail::Ticket reference(commons_.hosting,
                                 commons_.hosting->write(device.index(), written, {}));
  if (!fatal_) fatal_ = attempt([&] { pipe_->skip(bytes); });
  unread_bulk_ -= bytes;
}

void Session::read(Decoder& in) {
  const Device& device = device_in(in);
  const std::vector<Buffer> parts = buffers_in(in);
  std::vector<detail::View> views;
  views.reserve(parts.size());
  for (const Buffer& part : parts) views.push_back(detail::Handles::view(part, device));
  submit(Result::nothing, [&] {
    return detail::Ticket(
        commons_.hosting,
        commons_.hosting->tap(device.index(), views, outlet_.stream_as(request_.serial)));
  });
}

void Session::fill(Decoder& in) {
  const Buffer to = buffer_in(in);
  const auto pattern = in.next<std::string_view>();
  submit(Result::nothing, [&] { return to.device().fill(to, std::as_bytes(std::span(pattern))); });
}

}  // namespace peerlane::node
