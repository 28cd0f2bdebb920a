#include "client/bodies.hpp"

#include "transfer/peer/layout.hpp"

namespace peerlane::client {

using detail::View;

void refuse_on_node(const char* what, const char* remedy) {
  raise(Errc::invalid_argument, "{} cannot reach a node, which is another process; {}", what,
        remedy);
}

std::string fill_body(Link& link, View to, std::span<const std::byte> pattern, Stream stream) {
  refuse_stream(stream);
  return encoded(ref_of(link, to), text_of(pattern));
}

std::string half_body(Link& link, std::uint64_t id, View view, const TransferOptions& options) {
  refuse_stream(options.stream);
  return encoded(id, options.peer, options.timeout, options.route, ref_of(link, view),
                 manifest_of(view));
}

std::string copy_body(Link& link, View from, View to, const TransferOptions& options) {
  return half_body(link, 0, from, options) + encoded(ref_of(link, to), manifest_of(to));
}

std::string access_body(Link& link, View own, const detail::RemoteView& remote,
                        const Manifest* theirs, const AccessOptions& options) {
  refuse_stream(options.stream);
  const Notification notify = options.notify.value_or(Notification{});
  return encoded_exposure(*remote.exposed, nullptr) +
         encoded(transfer::encode_view(remote.bytes), theirs != nullptr ? theirs->encoded() : "",
                 ref_of(link, own), manifest_of(own), options.timeout, options.route,
                 options.notify.has_value(), notify.id, text_of(notify.bytes));
}

}  // namespace peerlane::client
