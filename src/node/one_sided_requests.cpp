// Exposures, and the accesses to them.
#include "client/request.hpp"
#include "node/request.hpp"
#include "transfer/peer/layout.hpp"

namespace peerlane::node {

using detail::Handles;

void serve_expose(Request& request) {
  const std::string_view name = request.text();
  const ExposeOptions options{.writable = request.in.next<bool>()};
  const Buffer buffer = request.buffer();
  const Manifest manifest = Manifest::decode(request.text(), buffer.size());
  request.responses.expect(request.header.serial, Request::Result::answered);
  request.answer(client::encoded(request.handles.expose(buffer, [&] {
    return Handles::expose(request.node.runtime, name, buffer, &manifest, options,
                           &request.responses);
  })));
}

void serve_withdraw(Request& request) {
  const std::uint64_t id = request.in.next();
  request.submit(Request::Result::nothing, [&](detail::Tenant* tenant) {
    const auto& hosting = request.node.hosting;
    return Handles::future<Future<void>>(hosting, hosting->withdraw(id, tenant));
  });
  request.handles.forget_exposure(id);
}

void serve_remote(Request& request) {
  const std::string peer = request.peer_called(request.text());
  const std::string_view name = request.text();
  RemoteOptions options;
  request.in(options.timeout);
  request.submit_half(Request::Result::exposure, !peer.empty(), [&](detail::Tenant* tenant) {
    return Handles::remote(request.node.runtime, peer, name, options, tenant);
  });
}

void serve_access(Request& request) {
  detail::RemoteView view{client::decode_exposure(request.in), {}};
  if (view.exposed->size >> 62 != 0 || view.exposed->name.size() > 255)
    raise(Errc::invalid_argument, "no `remote` has given that exposure; see the node's protocol");
  view.bytes = transfer::decode_view(request.text(), view.exposed->size);
  const std::uint64_t pieces = view.bytes.pattern ? view.bytes.pattern->places.size() : 0;
  request.handles.check_pieces(request.halves.pieces() + pieces);
  const Manifest theirs = Manifest::decode(request.text(), view.bytes.size());
  const Remote remote = Handles::remote(request.node.hosting, std::move(view));
  const Buffer buffer = request.buffer();
  const Manifest own = Manifest::decode(request.text(), buffer.size());
  AccessOptions options;
  request.in(options.timeout, options.route);
  const bool has_peer = !request.peer_called(remote.peer()).empty();
  if (request.in.next<bool>()) {
    options.notify = {request.in.next(), std::as_bytes(std::span(request.text()))};
    if (!has_peer)
      request.node.accounts.check_message(*request.responses.account, request.responses.space);
  }
  const Side side = request.header.type == client::Type::put ? Side::send : Side::receive;
  if (!request.is_recorded) request.halves.count_pieces(request.header.serial, pieces);
  request.submit_half(Request::Result::counted_report, has_peer, [&](detail::Tenant* tenant) {
    return Handles::access(buffer.device(), side, buffer, &own, remote, &theirs, options, tenant);
  });
}

}  // namespace peerlane::node
