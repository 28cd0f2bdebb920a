// A session's life, and the requests that are one call of the runtime's.
#include "node/session.hpp"

#include "base/log.hpp"

namespace peerlane::node {
namespace {

using client::encoded;
using client::Header;
using client::Type;

constexpr unsigned max_side_jobs = 64;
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
  scheduler::Tenant::current = &responses_;
  const Failure cause = attempt([&] {
    while (serve_next()) {
    }
  });
  scheduler::Tenant::current = nullptr;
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
  is_ending_ = cause != nullptr;
  if (cause) send_away(cause);
  handles_.release_all();  // A compile may take long, and add kernels.
  side_thread_.reset();
  handles_.release_all();
  // Before the answer to `close`, so that the client's next connection meets what this one left.
  responses_.await_answers();
  node_.spaces.leave(responses_.space, who);
  node_.accounts.close(responses_.account, responses_.space);
  if (!cause) responses_.end_with({.type = Type::answer, .serial = request_.serial}, {});
  responses_.join();
  on_end_();
}

bool Session::serve_next() {
  responses_.keep_pace();
  const std::uint64_t serial = request_.serial + 1;
  pipe_->read_timeout = forever;
  request_ = Header::of(pipe_->next(sizeof request_));
  pipe_->read_timeout = node_.config.limits.client_timeout;
  if (request_.serial != serial)
    raise(Errc::invalid_argument, "a request has the serial {} in place of {}; count them from 1",
          request_.serial, serial);
  if (const std::uint64_t max = node_.config.limits.frame_bytes; request_.length > max)
    raise(Errc::resource_limit,
          "a request has {} bytes, and limits.frame_bytes is {}; make it smaller", request_.length,
          max);
  const std::string_view body = pipe_->next(request_.length);
  if (request_.type == Type::close) return false;

  unread_bulk_ = request_.type == Type::write ? request_.first : 0;
  if (request_.type != Type::launch || pipe_->buffered() < flood_bytes) {
    permit_.reset();
  } else if (!permit_) {
    permit_.emplace(node_.floods);
  }
  const Failure refusal = attempt([&] { dispatch(Decoder(body)); });
  if (fatal_) raise(fatal_);
  if (refusal) responses_.send_failure({.type = Type::refused, .serial = serial}, refusal);
  pipe_->skip(unread_bulk_);
  return true;
}

void Session::dispatch(Decoder in) {
  const Runtime& runtime = node_.runtime;
  const auto text = [&] { return in.next<std::string_view>(); };
  if (only_looks_ && request_.type != Type::status && request_.type != Type::describe)
    raise(Errc::invalid_argument, "this connection is for `status` alone; make another");
  switch (request_.type) {
    case Type::describe: return describe(in);
    case Type::allocate: return allocate(in);
    case Type::strided:
    case Type::blocks:
    case Type::concat: return make_view(in);
    case Type::write: return write(in);
    case Type::read: return read(in);
    case Type::fill: return fill(in);
    case Type::compile:
    case Type::load: return build(in);
    case Type::launch: return launch(in);
    case Type::tensor_map: return make_tensor_map(in);
    case Type::send:
    case Type::receive:
    case Type::copy: return transfer(in);
    case Type::send_message:
    case Type::receive_message: return message(in);
    case Type::put_back: return put_back(in);
    case Type::forget: return forget(in);
    case Type::peers: return answer(encoded(runtime.peers()));
    case Type::cancel: return answer(encoded(halves_.cancel(in.next())));
    case Type::open: return answer_with(handles_.add(request_.serial, runtime.open(text())));
    case Type::pending: return answer(encoded(runtime.pending()));
    case Type::stats: return answer(encoded(runtime.stats()));
    case Type::status: return answer(node_.status());
    case Type::route: {
      const Device& from = device_in(in);
      const RouteInfo found = runtime.route(from, device_in(in));
      return answer(encoded(found.route, found.reason));
    }
    case Type::memory_usage: {
      const MemoryUsage usage = device_in(in).memory_usage();
      return answer(encoded(usage.device, usage.pinned));
    }
    case Type::trim:
      return aside([&device = device_in(in)] {
        device.trim();
        return std::string();
      });
    case Type::end_profile:
      return void(submit(Result::time, [&] { return handles_.end_profile(in.next()); }));

    case Type::release: handles_.release(in.next()); break;
    case Type::clear_failure: buffer_in(in).clear_failure(); break;
    case Type::start_profile: handles_.start_profile(request_.serial, device_in(in)); break;
    case Type::drop: runtime.drop(text()); break;
    case Type::remove_peer: runtime.remove_peer(text()); break;
    case Type::keep: {
      const std::string_view name = text();
      node_.accounts.check_keep(*responses_.account);
      runtime.keep(name, buffer_in(in));
      break;
    }
    case Type::add_peer: {
      const std::string_view name = text();
      runtime.add_peer(name, text());
      break;
    }
    default:
      raise(Errc::unavailable, "there is no request of type {}; run a node as new as its client",
            static_cast<int>(request_.type));
  }
  answer();
}

void Session::describe(Decoder& in) {
  std::string name;
  std::string space;
  std::uint64_t pid = 0;
  in(name, space, pid);
  if (std::max(name.size(), space.size()) > 255)
    raise(Errc::invalid_argument, "the name has {} bytes and the space's {}; give 255 at most",
          name.size(), space.size());
  if (request_.serial == 1) identify(name, space, pid);
  if (name != responses_.account->name || space != space_name_)
    raise(Errc::invalid_argument,
          "only the first request can name a client and its space; connect again");
  std::vector<DeviceInfo> devices;
  for (const Device& device : node_.devices) devices.push_back(device.info());
  const RuntimeOptions& options = node_.config.runtime;
  answer(encoded(node_.runtime.address(), options.alignment.device, options.alignment.pinned,
                 options.limits.view_pieces, node_.config.limits.frame_bytes, devices));
}

void Session::identify(const std::string& name, const std::string& space, std::uint64_t pid) {
  const std::lock_guard lock(identity_mutex_);
  responses_.account = node_.accounts.open(name);
  if (!space.empty()) responses_.space = node_.spaces.join(space);
  space_name_ = space;
  if (pid_ == 0) pid_ = pid;
}

void Session::confirm() {
  if ((request_.flags & Header::wants_taken) != 0)
    responses_.send_frame({.type = Type::taken, .serial = request_.serial});
}

void Session::aside(std::function<std::string()> work) {
  if (side_jobs_ >= max_side_jobs)
    raise(Errc::resource_limit,
          "{} compiles, loads and trims of this client wait; let them end first", max_side_jobs);
  if (!side_thread_) side_thread_.emplace("pl-client-side");
  ++side_jobs_;
  side_thread_->post([this, serial = request_.serial, work = std::move(work)] {
    std::string body;
    const Failure refusal = is_ending_ ? nullptr : attempt([&] { body = work(); });
    --side_jobs_;
    if (is_ending_) return;
    refusal ? responses_.send_failure({.type = Type::refused, .serial = serial}, refusal)
            : responses_.send_frame({.type = Type::answer, .serial = serial}, std::move(body));
  });
}

const Device& Session::device_in(Decoder& in) const {
  const std::uint64_t index = in.next();
  if (index >= node_.devices.size())
    raise(Errc::invalid_argument, "there is no device {}; this node has 0 to {}", index,
          node_.devices.size() - 1);
  return node_.devices[index];
}

std::vector<Buffer> Session::buffers_in(Decoder& in) const {
  std::vector<Buffer> buffers;
  for (std::size_t left = in.count(); left > 0; --left) buffers.push_back(buffer_in(in));
  return buffers;
}

}  // namespace peerlane::node
