// Transfers and messages.
#include "node/request.hpp"

namespace peerlane::node {

namespace {

template <class Submit>
void submit_claiming(const Request& request, Request::Result result, const PeerIds::Key& key,
                     Submit step) {
  if (!key.peer.empty() && !request.is_recorded)
    request.halves.claim(request.header.serial, key, request.responses.space);
  request.submit_half(result, !key.peer.empty(), step);
}

}  // namespace

void serve_transfer(Request& request) {
  const std::uint64_t id = request.in.next();
  TransferOptions options{.peer = request.peer_called(request.text())};
  request.in(options.timeout, options.route);
  const Buffer buffer = request.buffer();
  const Manifest manifest = Manifest::decode(request.text(), buffer.size());
  if (request.header.type == client::Type::copy) {
    const Buffer to = request.buffer();
    const Manifest to_manifest = Manifest::decode(request.text(), to.size());
    return request.submit_half(Request::Result::counted_report, false, [&](detail::Tenant* tenant) {
      return detail::Handles::copy(request.node.runtime, buffer, &manifest, to, &to_manifest,
                                   options, tenant);
    });
  }
  const Side side = request.header.type == client::Type::send ? Side::send : Side::receive;
  const bool is_counted = side == Side::send || !options.peer.empty();
  submit_claiming(request, is_counted ? Request::Result::counted_report : Request::Result::report,
                  {id, false, options.peer}, [&](detail::Tenant* tenant) {
                    return detail::Handles::transfer(buffer.device(), side, id, buffer, &manifest,
                                                     options, tenant);
                  });
}

void serve_message(Request& request) {
  const std::uint64_t id = request.in.next();
  MessageOptions options{request.peer_called(request.text())};
  request.in(options.timeout);
  const auto bytes = std::as_bytes(std::span(request.text()));
  const PeerIds::Key key{id, true, options.peer};
  if (request.header.type == client::Type::receive_message)
    return submit_claiming(request, Request::Result::message, key, [&](detail::Tenant* tenant) {
      return detail::Handles::message<MessageFuture>(request.node.runtime, Side::receive, id, {},
                                                     options, tenant);
    });
  if (options.peer.empty())
    request.node.accounts.check_message(*request.responses.account, request.responses.space);
  submit_claiming(request, Request::Result::nothing_of_half, key, [&](detail::Tenant* tenant) {
    return detail::Handles::message<Future<void>>(request.node.runtime, Side::send, id, bytes,
                                                  options, tenant);
  });
}

void serve_put_back(Request& request) {
  const std::uint64_t id = request.in.next();
  const std::string peer = request.peer_called(request.text());
  const auto bytes = std::as_bytes(std::span(request.text()));
  const Bytes borrowed({std::shared_ptr<void>(), bytes.data()}, bytes.size());
  request.node.hosting->put_back(id, {borrowed, peer, request.in.next()}, &request.responses);
  request.answer();
}

// With a peer, it would shift the pairs of another client that is using the id.
void serve_forget(Request& request) {
  const std::uint64_t id = request.in.next();
  const std::string peer = request.peer_called(request.text());
  std::optional<PeerIds::Claim> transfers;
  std::optional<PeerIds::Claim> messages;
  if (!peer.empty()) {
    transfers.emplace(request.node.peer_ids, PeerIds::Key{id, false, peer},
                      request.responses.space);
    messages.emplace(request.node.peer_ids, PeerIds::Key{id, true, peer}, request.responses.space);
  }
  detail::named("forget", [&] { request.node.hosting->forget(id, peer, &request.responses); });
  transfers.reset();  // Before the client can tell another that the id is free.
  messages.reset();
  request.answer();
}

}  // namespace peerlane::node
