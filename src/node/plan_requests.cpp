// Plans, and their runs.
#include "node/request.hpp"

namespace peerlane::node {
namespace {

using client::Type;
using detail::Call;
using detail::Handles;

/// Takes the next *call* of the body, and serves it as the request that it is.
Call take_call(Request& request) {
  detail::Recording recording(*request.node.hosting);
  client::Header header = request.header;
  header.type = request.in.next<Type>();
  Request inner{header,
                client::Decoder(request.text()),
                request.node,
                request.handles,
                request.halves,
                request.responses,
                request.side_jobs,
                request.bulk,
                true};
  switch (header.type) {
    case Type::launch: serve_launch(inner); break;
    case Type::fill: serve_fill(inner); break;
    case Type::send:
    case Type::receive:
    case Type::copy: serve_transfer(inner); break;
    case Type::get:
    case Type::put: serve_access(inner); break;
    default:
      raise(Errc::invalid_argument, "a plan holds no request of type {}; see the node's protocol",
            static_cast<int>(header.type));
  }
  return std::move(recording.calls.front());
}

/// Does for one call of a run what its own request would. Returns whether it has a peer.
bool admit(const Request& request, const Call& call) {
  if (const auto* const access = std::get_if<Call::Access>(&call.kind)) {
    const bool has_peer = !request.peer_called(access->remote.exposed->peer).empty();
    if (access->notify_id && !has_peer)
      request.node.accounts.check_message(*request.responses.account, request.responses.space);
    return has_peer;
  }
  const auto* const half = std::get_if<Call::Half>(&call.kind);
  if (half == nullptr || call.options.peer.empty()) return false;
  request.halves.claim(request.header.serial, {half->id, false, call.options.peer},
                       request.responses.space);
  return true;
}

}  // namespace

void serve_record(Request& request) {
  const std::size_t count = request.in.count();
  request.handles.check_room(count + 1);
  std::vector<Call> calls;
  std::uint64_t pieces = 0;
  for (std::size_t i = 0; i < count; ++i) {
    if (const Failure failure = attempt([&] { calls.push_back(take_call(request)); }))
      raise(failure->code(), "call {} of the plan: {}", i + 1, failure->what());
    request.handles.check_pieces(pieces += HandleTable::pieces_of(calls.back()));
  }
  request.handles.add(request.header.serial, Handles::plan(request.node.runtime, std::move(calls)));
  request.answer();
}

void serve_run(Request& request) {
  const Plan plan = request.handles.plan(request.in.next());
  const std::vector<Call>& calls = Handles::planned(plan).calls;
  detail::RunRequest run;
  std::uint64_t pieces = 0;
  for (std::size_t left = request.in.count(); left > 0; --left) {
    const std::uint64_t index = request.in.next();
    if (index >= calls.size() || (!run.changes.empty() && index <= run.changes.back().first))
      raise(Errc::invalid_argument,
            "the run changes call {} of {}; give rising indices, counted from 0", index,
            calls.size());
    pieces += HandleTable::pieces_of(run.changes.emplace_back(index, take_call(request)).second);
    request.handles.check_pieces(request.halves.pieces() + pieces);
  }

  bool has_peer = false;
  try {
    request.halves.count_pieces(request.header.serial, pieces);
    for (const Call& call : calls) has_peer |= admit(request, call);
    for (const auto& [index, call] : run.changes) has_peer |= admit(request, call);
  } catch (...) {
    request.halves.remove(request.header.serial);
    throw;
  }
  request.submit_half(Request::Result::nothing_of_half, has_peer, [&](detail::Tenant* tenant) {
    return Handles::run(plan, {}, std::move(run), tenant);
  });
}

}  // namespace peerlane::node
