// Transfers and messages.
#include "node/session.hpp"

namespace peerlane::node {

std::string Session::peer_in(Decoder& in) const {
  const auto peer = in.next<std::string_view>();
  if (peer.size() > 255)
    raise(Errc::not_found, "no peer has a name of {} bytes; check it", peer.size());
  return std::string(peer != commons_.config.runtime.name ? peer : "");
}

// Turns with a peer outlive the clients that took them: its end may still be counting.
std::optional<std::uint64_t> Session::use_id(std::uint64_t id, const std::string& peer) {
  if (!peer.empty()) return {};
  commons_.ids.use(ids_, id);
  return id;
}

void Session::transfer(Decoder& in) {
  const std::uint64_t id = in.next();
  TransferOptions options{.peer = peer_in(in)};
  in(options.timeout, options.route);
  const Buffer buffer = buffer_in(in);
  const Manifest manifest = Manifest::decode(in.next<std::string_view>(), buffer.size());
  const client::Type type = request_.type;
  const bool is_copy = type == client::Type::copy;
  const auto used = is_copy ? std::nullopt : use_id(id, options.peer);
  const bool is_counted = type != client::Type::receive || !options.peer.empty();
  const Transfer half = submit(is_counted ? Result::counted_report : Result::report, [&] {
    if (!is_copy)
      return detail::Handles::transfer(buffer.device(),
                                       type == client::Type::send ? Side::send : Side::receive, id,
                                       buffer, &manifest, options);
    const Buffer to = buffer_in(in);
    const Manifest to_manifest = Manifest::decode(in.next<std::string_view>(), to.size());
    return detail::Handles::copy(commons_.runtime, buffer, &manifest, to, &to_manifest, options);
  });
  halves_.add(request_.serial, detail::Handles::completion(half), used);
}

void Session::message(Decoder& in) {
  const std::uint64_t id = in.next();
  MessageOptions options{peer_in(in)};
  in(options.timeout);
  const auto bytes = std::as_bytes(std::span(in.next<std::string_view>()));
  const auto used = use_id(id, options.peer);
  const auto post = [&](Result result, auto step) {
    halves_.add(request_.serial, detail::Handles::completion(submit(result, step)), used);
  };
  if (request_.type == client::Type::send_message) {
    post(Result::sent_message, [&] { return commons_.runtime.send_message(id, bytes, options); });
  } else {
    post(Result::message, [&] { return commons_.runtime.receive_message(id, options); });
  }
}

void Session::put_back(Decoder& in) {
  const std::uint64_t id = in.next();
  const std::string peer = peer_in(in);
  commons_.hosting->put_back(id, peer, std::as_bytes(std::span(in.next<std::string_view>())));
  answer();
}

void Session::forget(Decoder& in) {
  const std::uint64_t id = in.next();
  const std::string peer = peer_in(in);
  commons_.runtime.forget(id, peer);
  if (peer.empty()) commons_.ids.note_forgotten(id);
  answer();
}

}  // namespace peerlane::node
