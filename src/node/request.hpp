// One request of a client's, and the functions that serve each type.
#pragma once

#include "client/codec.hpp"
#include "node/handle_table.hpp"
#include "node/side_jobs.hpp"

namespace peerlane::node {

/// The bytes that follow a `write` on a client's socket.
struct BulkInput {
  net::Pipe& pipe;
  std::uint64_t unread = 0;
  Failure broken{};  ///< If set, the connection cannot go on.
  std::atomic<bool> is_reading{false};
};

/// A request, with all of its client's that serving it needs. Confined to that client's thread.
struct Request {
  using Result = ResponseWriter::Result;

  // The two ways in which it ends, unless its handler throws: now, or with its operation.
  void answer(std::string body = {}) const {
    responses.send_frame({.type = client::Type::answer, .serial = header.serial}, std::move(body));
  }
  /// `step` gets the tenant to submit for.
  template <class Submit>
  auto submit(Result result, Submit step) const {  // NOLINT(modernize-use-nodiscard)
    if (is_recorded) return step(nullptr);
    responses.expect(header.serial, result);
    auto future = step(&responses);
    if ((header.flags & client::Header::wants_taken) != 0)
      responses.send_frame({.type = client::Type::taken, .serial = header.serial});
    return future;
  }

  /// The same for a half, which `cancel` can then find.
  template <class Submit>
  void submit_half(Result result, bool has_peer, Submit step) const {
    if (is_recorded) return void(step(nullptr));
    try {
      halves.add(header.serial, detail::Handles::completion(submit(result, step)), has_peer);
    } catch (...) {
      halves.remove(header.serial);
      throw;
    }
  }

  // These take the next field of its body.
  const Device& device() {
    const std::uint64_t index = in.next();
    if (index >= node.devices.size())
      raise(Errc::invalid_argument, "there is no device {}; this node has 0 to {}", index,
            node.devices.size() - 1);
    return node.devices[index];
  }
  Buffer buffer() { return handles.buffer(in.next<client::Ref>()); }
  std::string_view text() { return in.next<std::string_view>(); }
  /// Empty for the node itself, by whichever name.
  [[nodiscard]] std::string peer_called(std::string_view name) const {
    if (name.size() > 255 && name != any_peer)
      raise(Errc::not_found, "no peer has a name of {} bytes; check it", name.size());
    return std::string(name != node.config.runtime.name ? name : "");
  }

  const client::Header& header;
  client::Decoder in;
  NodeState& node;
  HandleTable& handles;
  Halves& halves;
  ResponseWriter& responses;
  SideJobs& side_jobs;
  BulkInput& bulk;
  /// It is a call within a `record` or a `run`, which takes it. It has no answer of its own.
  bool is_recorded = false;
};

// memory_requests.cpp
void serve_allocate(Request& request);
void serve_open(Request& request);
void serve_view(Request& request);
void serve_write(Request& request);
void serve_read(Request& request);
void serve_fill(Request& request);

// kernel_requests.cpp
void serve_build(Request& request);
void serve_launch(Request& request);
void serve_tensor_map(Request& request);

// transfer_requests.cpp
void serve_transfer(Request& request);
void serve_message(Request& request);
void serve_put_back(Request& request);
void serve_forget(Request& request);

// plan_requests.cpp
void serve_record(Request& request);
void serve_run(Request& request);

// one_sided_requests.cpp
void serve_expose(Request& request);
void serve_withdraw(Request& request);
void serve_remote(Request& request);
void serve_access(Request& request);

}  // namespace peerlane::node
