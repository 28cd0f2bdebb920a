// Transfers and messages.
#include "node/session.hpp"

namespace peerlane::node {

IdUsers::Key Session::key_in(Decoder& in) const {
  const std::uint64_t id = in.next();
  const auto peer = in.next<std::string_view>();
  if (peer.size() > 255)
    raise(Errc::not_found, "no peer has a name of {} bytes; check it", peer.size());
  return {id, std::string(peer != commons_.config.runtime.name ? peer : "")};
}

void Session::transfer(Decoder& in) {
  const IdUsers::Key key = key_in(in);
  TransferOptions options{.peer = key.second, .timeout = in.next<std::chrono::nanoseconds>()};
  if (const std::uint64_t route = in.next(); route > static_cast<std::uint64_t>(Route::ucx) + 1) {
    raise(Errc::invalid_argument, "there is no route {}; see the node's protocol", route);
  } else if (route != 0) {
    options.route = static_cast<Route>(route - 1);
  }
  const Buffer buffer = buffer_in(in);
  const client::Type type = request_.type;
  const bool is_copy = type == client::Type::copy;
  if (!is_copy) commons_.ids.use(ids_, key);
  const bool is_counted = type != client::Type::receive || !key.second.empty();
  const Transfer half = submit(is_counted ? Result::counted_report : Result::report, [&] {
    if (is_copy) return commons_.runtime.copy(buffer, buffer_in(in), options);
    return type == client::Type::send ? buffer.device().send(key.first, buffer, options)
                                      : buffer.device().receive(key.first, buffer, options);
  });
  halves_.add(request_.serial, detail::Handles::completion(half),
              is_copy ? std::nullopt : std::optional(key));
}

void Session::message(Decoder& in) {
  const IdUsers::Key key = key_in(in);
  const MessageOptions options{key.second, in.next<std::chrono::nanoseconds>()};
  const auto bytes = std::as_bytes(std::span(in.next<std::string_view>()));
  commons_.ids.use(ids_, key);
  const auto post = [&](Result result, auto step) {
    halves_.add(request_.serial, detail::Handles::completion(submit(result, step)), key);
  };
  if (request_.type == client::Type::send_message) {
    post(Result::sent_message,
         [&] { return commons_.runtime.send_message(key.first, bytes, options); });
  } else {
    post(Result::message, [&] { return commons_.runtime.receive_message(key.first, options); });
  }
}

}  // namespace peerlane::node
