// Transfers and messages.
#include "node/session.hpp"

namespace peerlane::node {

std::string Session::peer_in(Decoder& in) const {
  const auto peer = in.next<std::string_view>();
  if (peer.size() > 255)
    raise(Errc::not_found, "no peer has a name of {} bytes; check it", peer.size());
  return std::string(peer != node_.config.runtime.name ? peer : "");
}

template <class Submit>
void Session::submit_half(Result result, const PeerIds::Key& key, Submit step) {
  if (!key.peer.empty()) halves_.claim(request_.serial, key, responses_.space);
  try {
    halves_.add(request_.serial, detail::Handles::completion(submit(result, step)));
  } catch (...) {
    halves_.remove(request_.serial);
    throw;
  }
}

void Session::transfer(Decoder& in) {
  const std::uint64_t id = in.next();
  TransferOptions options{.peer = peer_in(in)};
  in(options.timeout, options.route);
  const Buffer buffer = buffer_in(in);
  const Manifest manifest = Manifest::decode(in.next<std::string_view>(), buffer.size());
  if (request_.type == client::Type::copy) {
    const Buffer to = buffer_in(in);
    const Manifest to_manifest = Manifest::decode(in.next<std::string_view>(), to.size());
    return submit_half(Result::counted_report, {}, [&] {
      return detail::Handles::copy(node_.runtime, buffer, &manifest, to, &to_manifest, options);
    });
  }
  const Side side = request_.type == client::Type::send ? Side::send : Side::receive;
  const bool is_counted = side == Side::send || !options.peer.empty();
  submit_half(is_counted ? Result::counted_report : Result::report, {id, false, options.peer}, [&] {
    return detail::Handles::transfer(buffer.device(), side, id, buffer, &manifest, options);
  });
}

void Session::message(Decoder& in) {
  const std::uint64_t id = in.next();
  MessageOptions options{peer_in(in)};
  in(options.timeout);
  const auto bytes = std::as_bytes(std::span(in.next<std::string_view>()));
  const PeerIds::Key key{id, true, options.peer};
  if (request_.type == client::Type::receive_message)
    return submit_half(Result::message, key,
                       [&] { return node_.runtime.receive_message(id, options); });
  if (options.peer.empty()) node_.accounts.check_message(*responses_.account, responses_.space);
  submit_half(Result::sent_message, key,
              [&] { return node_.runtime.send_message(id, bytes, options); });
}

void Session::put_back(Decoder& in) {
  const std::uint64_t id = in.next();
  const std::string peer = peer_in(in);
  node_.hosting->put_back(id, peer, std::as_bytes(std::span(in.next<std::string_view>())));
  answer();
}

// With a peer, it would shift the pairs of another client that is using the id.
void Session::forget(Decoder& in) {
  const std::uint64_t id = in.next();
  const std::string peer = peer_in(in);
  if (peer.empty()) {
    node_.runtime.forget(id);
  } else {
    const PeerIds::Claim transfers(node_.peer_ids, {id, false, peer}, responses_.space);
    const PeerIds::Claim messages(node_.peer_ids, {id, true, peer}, responses_.space);
    node_.runtime.forget(id, peer);
  }
  answer();
}

}  // namespace peerlane::node
