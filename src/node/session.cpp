#include "node/session.hpp"

#include "base/log.hpp"

namespace peerlane::node {
namespace {

using client::encoded;
using client::Header;
using client::Type;

/// A launch with so much behind it is part of a flood.
constexpr std::size_t flood_bytes = 1024;

}  // namespace

Session::Session(NodeState& node, std::unique_ptr<net::Pipe> pipe, std::chrono::nanoseconds beat,
                 std::uint64_t number, std::string origin, bool only_looks,
                 std::function<void()> on_end)
    : node_(node),
      pipe_(std::move(pipe)),
      number_(number),
      origin_(std::move(origin)),
      only_looks_(only_looks),
      on_end_(std::move(on_end)),
      responses_(node, *pipe_, halves_, beat),
      thread_(start_thread("pl-client", [this] { run(); })) {}

ClientState Session::state() {
  const auto [halves, oldest] = halves_.census();
  const std::lock_guard lock(identity_mutex_);
  return {number_,
          responses_.account->name,
          space_name_,
          pid_,
          origin_,
          Clock::now() - since_,
          responses_.account->memory_bytes,
          handles_.handle_count,
          handles_.kernel_count,
          responses_.unanswered(),
          halves,
          oldest};
}

void Session::run() {
  responses_.number = responses_.space = number_;
  const Failure cause = attempt([&] {
    while (serve_next()) {
    }
  });
  permit_.reset();
  const std::string& name = responses_.account->name;
  const std::string who =
      fmt::format("client {}{}", number_, name.empty() ? "" : fmt::format(" {}", quote(name)));
  const bool was_wrong = cause && cause->code() != Errc::peer_lost;
  const std::string news =
      fmt::format("{} has gone{}{}", who, cause ? ": " : "", cause ? printable(cause->what()) : "");
  was_wrong ? log::warning(news) : log::info(news);

  halves_.abandon(
      cause ? make_failure(Errc::peer_lost, "its {} was lost; post both halves again", who)
            : make_failure(Errc::shutting_down,
                           "its runtime was closed before its partner had come, or its "
                           "peer had answered; wait for it first"),
      cause != nullptr);
  if (cause) {
    side_jobs_.drop();
    send_away(cause);
  }
  handles_.release_all();  // A compile may take long, and add kernels.
  side_jobs_.join();
  handles_.release_all();
  // Before the answer to `close`, so that the client's next connection meets what this one left.
  responses_.await_answers();
  node_.spaces.leave(responses_.space, who);
  node_.accounts.close(responses_.account, responses_.space);
  if (!cause) responses_.end_with({.type = Type::answer, .serial = header_.serial}, {});
  responses_.join();
  on_end_();
}

bool Session::serve_next() {
  responses_.keep_pace();
  const std::uint64_t serial = header_.serial + 1;
  pipe_->read_timeout = forever;
  header_ = Header::of(pipe_->next(sizeof header_));
  pipe_->read_timeout = node_.config.limits.client_timeout;
  if (header_.serial != serial)
    raise(Errc::invalid_argument, "a request has the serial {} in place of {}; count them from 1",
          header_.serial, serial);
  if (const std::uint64_t max = node_.config.limits.frame_bytes; header_.length > max)
    raise(Errc::resource_limit,
          "a request has {} bytes, and limits.frame_bytes is {}; make it smaller", header_.length,
          max);
  const std::string_view body = pipe_->next(header_.length);
  if (header_.type == Type::close) return false;

  bulk_.unread = header_.type == Type::write ? header_.first : 0;
  if (header_.type != Type::launch || pipe_->buffered() < flood_bytes) {
    permit_.reset();
  } else if (!permit_) {
    permit_.emplace(node_.floods);
  }
  Request request{header_, client::Decoder(body), node_, handles_, halves_, responses_, side_jobs_,
                  bulk_};
  const Failure refusal = attempt([&] { dispatch(request); });
  if (bulk_.broken) raise(bulk_.broken);
  if (refusal) responses_.send_failure({.type = Type::refused, .serial = serial}, refusal);
  pipe_->skip(bulk_.unread);
  return true;
}

void Session::dispatch(Request& request) {
  const Runtime& runtime = node_.runtime;
  if (only_looks_ && request.header.type != Type::status && request.header.type != Type::describe)
    raise(Errc::invalid_argument, "this connection is for `status` alone; make another");
  switch (request.header.type) {
    case Type::describe: return describe(request);
    case Type::allocate: return serve_allocate(request);
    case Type::strided:
    case Type::blocks:
    case Type::concat: return serve_view(request);
    case Type::write: return serve_write(request);
    case Type::read: return serve_read(request);
    case Type::fill: return serve_fill(request);
    case Type::compile:
    case Type::load: return serve_build(request);
    case Type::launch: return serve_launch(request);
    case Type::tensor_map: return serve_tensor_map(request);
    case Type::send:
    case Type::receive:
    case Type::copy: return serve_transfer(request);
    case Type::send_message:
    case Type::receive_message: return serve_message(request);
    case Type::put_back: return serve_put_back(request);
    case Type::forget: return serve_forget(request);
    case Type::expose: return serve_expose(request);
    case Type::withdraw: return serve_withdraw(request);
    case Type::remote: return serve_remote(request);
    case Type::get:
    case Type::put: return serve_access(request);
    case Type::record: return serve_record(request);
    case Type::run: return serve_run(request);
    case Type::peers: return request.answer(encoded(runtime.peers()));
    case Type::cancel: return request.answer(encoded(halves_.cancel(request.in.next())));
    case Type::open: return serve_open(request);
    case Type::pending: return request.answer(encoded(runtime.pending()));
    case Type::stats: return request.answer(encoded(runtime.stats()));
    case Type::status: return request.answer(node_.status());
    case Type::route: {
      const Device& from = request.device();
      return request.answer(encoded(runtime.route(from, request.device())));
    }
    case Type::memory_usage: return request.answer(encoded(request.device().memory_usage()));
    case Type::trim:
      return side_jobs_.post(request.header.serial, [&device = request.device()] {
        device.trim();
        return std::string();
      });
    case Type::end_profile:
      return void(request.submit(Request::Result::time, [&](detail::Tenant*) {
        return handles_.end_profile(request.in.next());
      }));

    case Type::release: handles_.release(request.in.next()); break;
    case Type::clear_failure: request.buffer().clear_failure(); break;
    case Type::start_profile:
      handles_.start_profile(request.header.serial, request.device(), &responses_);
      break;
    case Type::drop: runtime.drop(request.text()); break;
    case Type::remove_peer: runtime.remove_peer(request.text()); break;
    case Type::unsubscribe: handles_.unsubscribe(request.in.next()); break;
    case Type::on_peer: {
      const std::uint64_t number = request.in.next();
      handles_.subscribe(number, responses_.peer_changes(number));
      break;
    }
    case Type::keep: {
      const std::string_view name = request.text();
      node_.accounts.check_keep(*responses_.account);
      detail::Handles::keep(runtime, name, request.buffer(), &responses_);
      break;
    }
    case Type::add_peer: {
      const std::string_view name = request.text();
      runtime.add_peer(name, request.text());
      break;
    }
    default:
      raise(Errc::unavailable, "there is no request of type {}; run a node as new as its client",
            static_cast<int>(request.header.type));
  }
  request.answer();
}

void Session::describe(Request& request) {
  std::string name;
  std::string space;
  std::uint64_t pid = 0;
  request.in(name, space, pid);
  if (std::max(name.size(), space.size()) > 255)
    raise(Errc::invalid_argument, "the name has {} bytes and the space's {}; give 255 at most",
          name.size(), space.size());
  if (header_.serial == 1) identify(name, space, pid);
  if (name != responses_.account->name || space != space_name_)
    raise(Errc::invalid_argument,
          "only the first request can name a client and its space; connect again");
  std::vector<DeviceInfo> devices;
  for (const Device& device : node_.devices) devices.push_back(device.info());
  const RuntimeOptions& options = node_.config.runtime;
  request.answer(encoded(node_.runtime.address(), options.alignment.device,
                         options.alignment.pinned, options.limits.view_pieces,
                         node_.config.limits.frame_bytes, devices));
}

void Session::identify(const std::string& name, const std::string& space, std::uint64_t pid) {
  const std::lock_guard lock(identity_mutex_);
  responses_.account = node_.accounts.open(name);
  if (!space.empty()) responses_.space = node_.spaces.join(space);
  space_name_ = space;
  if (pid_ == 0) pid_ = pid;
}

}  // namespace peerlane::node
