#include "client/remote_service.hpp"

#include <unistd.h>

#include "base/files.hpp"
#include "client/bodies.hpp"
#include "client/dial.hpp"
#include "client/launches.hpp"
#include "client/remote_plan.hpp"

namespace peerlane::client {
namespace {

using detail::Completion;
using detail::View;

void refuse_hooks(const ModuleHooks& hooks) {
  if (hooks.after_load || hooks.before_unload) refuse_on_node("module hooks", "leave them out");
}

RequestPtr describe(Link& link, const ConnectOptions& options) {
  return link.call(Type::describe, encoded(options.name, options.space, getpid()));
}

struct RemoteStopwatch final : detail::Stopwatch {
  RemoteStopwatch(const std::shared_ptr<detail::Service>& owner, Link& link, std::uint64_t serial,
                  std::size_t index)
      : Stopwatch(owner), handle(owner, link, serial), device(index) {}

  const Handle handle;
  const std::size_t device;
};

/// An operation is sent without waiting where nothing is left for the node to refuse. A half always
/// waits, since a refused one takes no turn, and its caller must know that before the next.
class RemoteService final : public detail::Service,
                            public std::enable_shared_from_this<RemoteService> {
 public:
  RemoteService(std::string_view url, const ConnectOptions& options)
      : link_(dial(url, options), std::string(url)) {
    const RequestPtr described = describe(link_, options);
    std::uint64_t frame_bytes = 0;
    Decoder{described->answer}(address_, alignment_.device, alignment_.pinned, piece_limit_,
                               frame_bytes, devices_);
    link_.set_frame_limit(frame_bytes);
  }

  [[nodiscard]] std::size_t device_count() const override { return devices_.size(); }
  [[nodiscard]] DeviceInfo info(std::size_t device) const override { return devices_[device]; }
  [[nodiscard]] Alignment alignment() const override { return alignment_; }
  [[nodiscard]] std::uint64_t piece_limit() const override { return piece_limit_; }
  [[nodiscard]] std::string address() const override { return address_; }

  [[nodiscard]] RouteInfo route(std::size_t from, std::size_t to) const override {
    return ask<RouteInfo>(Type::route, from, to);
  }
  MemoryUsage memory_usage(std::size_t device) override {
    return ask<MemoryUsage>(Type::memory_usage, device);
  }
  void trim(std::size_t device) override { tell(Type::trim, device); }
  std::vector<Pending> pending() override { return ask<std::vector<Pending>>(Type::pending); }
  Stats stats() override { return ask<Stats>(Type::stats); }
  void forget(std::uint64_t id, std::string_view peer, detail::Tenant* /*tenant*/) override {
    tell(Type::forget, id, peer);
  }
  void add_peer(std::string_view name, std::string_view at) override {
    tell(Type::add_peer, name, at);
  }
  std::vector<PeerInfo> peers() override { return ask<std::vector<PeerInfo>>(Type::peers); }
  void put_back(std::uint64_t id, const Message& message, detail::Tenant* /*tenant*/) override {
    tell(Type::put_back, id, message.peer, text_of(message), message.incarnation);
  }
  void remove_peer(std::string_view name) override { tell(Type::remove_peer, name); }
  std::uint64_t on_peer(std::function<void(const PeerInfo&)> callback) override {
    return link_.on_peer(std::move(callback));
  }
  void unsubscribe(std::uint64_t subscription) override { link_.unsubscribe(subscription); }

  std::shared_ptr<detail::Memory> allocate(std::size_t device, std::uint64_t bytes,
                                           const AllocateOptions& options) override {
    return memory_from(*tell(Type::allocate, device, bytes, options.persistent, options.pinned));
  }
  std::shared_ptr<detail::Memory> wrap(std::size_t /*device*/, Extent /*extent*/,
                                       std::shared_ptr<const void> /*owner*/,
                                       bool /*may_lend*/) override {
    refuse_on_node("this process's memory", "allocate there, and write to it");
  }
  void clear_failure(View view) override {
    if (link_.is_open()) tell(Type::clear_failure, ref_of(link_, view));
  }

  void keep(std::string_view name, detail::Kept buffer, detail::Tenant* /*tenant*/) override {
    tell(Type::keep, name, ref_of(link_, {buffer.memory.get(), buffer.extent}));
  }
  detail::Kept open(std::string_view name) override {
    std::shared_ptr<detail::Memory> memory = memory_from(*tell(Type::open, name));
    return {memory, memory->extent};
  }
  void drop(std::string_view name) override { tell(Type::drop, name); }

  std::shared_ptr<detail::Program> compile(std::size_t device, const KernelSource& source,
                                           const std::vector<std::string>& entries) override {
    refuse_hooks(source.hooks);
    return program_from(*tell(Type::compile, device, entries, source));
  }
  std::shared_ptr<detail::Program> load(std::size_t device, const KernelImage& image,
                                        const std::vector<std::string>& entries) override {
    refuse_hooks(image.hooks);
    return program_from(
        *tell(Type::load, device, entries,
              image.code.empty() ? read_file(image.path) : std::string(text_of(image.code))));
  }
  std::shared_ptr<detail::Program> adopt(std::size_t /*device*/, CUfunc_st* /*function*/,
                                         CUkern_st* /*kernel*/,
                                         std::shared_ptr<const void> /*owner*/) override {
    refuse_on_node("this process's kernel", "load() its cubin");
  }

  Completion* write(std::size_t device, std::span<const detail::Written> parts,
                    Stream stream) override {
    refuse_stream(stream);
    std::vector<Ref> refs;
    std::vector<std::span<const std::byte>> bulk;
    for (const detail::Written& part : parts) {
      refs.push_back(ref_of(link_, part.to));
      bulk.push_back(part.bytes);
    }
    const bool is_plain = parts.size() == 1 && parts[0].to.layout == nullptr;
    return link_.post(operation(Type::write, device), encoded(device, refs), !is_plain, bulk)
        .release();
  }

  Completion* read(std::size_t device, std::span<const View> parts, Stream stream) override {
    std::vector<std::uint64_t> sizes;
    std::uint64_t total = 0;
    for (const View& part : parts) {
      if ((total += part.extent.size()) >> 62 != 0)
        raise(Errc::invalid_argument, "the size overflows at part {}; name fewer bytes",
              sizes.size());
      sizes.push_back(part.extent.size());
    }
    std::unique_ptr<Request::Landing> landing;
    if (const Failure failure = attempt([&] { landing = make_landing(sizes); })) {
      RequestPtr failed = operation(Type::read, device);
      failed->failure = failure;
      (void)failed->settle();
      return failed.release();
    }
    return read_to(std::move(landing), device, parts, stream);
  }

  Completion* read_into(View from, std::byte* to, Stream stream) override {
    const std::uint64_t bytes = from.extent.size();
    return read_to(std::make_unique<Request::Landing>(Request::Landing{{}, {{to, bytes}}, bytes}),
                   from.memory->device, {&from, 1}, stream);
  }

  Completion* fill(View to, std::span<const std::byte> pattern, Stream stream,
                   detail::Tenant* /*tenant*/) override {
    return link_
        .post(operation(Type::fill, to.memory->device), fill_body(link_, to, pattern, stream),
              to.layout != nullptr)
        .release();
  }

  Completion* launch(std::size_t device, const detail::LaunchRequest& request,
                     detail::Tenant* /*tenant*/) override {
    refuse_stream(request.shape.stream);
    return static_cast<RemoteProgram&>(request.program)
        .launch(operation(Type::launch, device), request)
        .release();
  }

  TensorMap::Encoded tensor_map(View buffer, const TensorMapSpec& spec) override {
    std::string body = encoded(ref_of(link_, buffer), spec, spec.format.index());
    std::visit(Encoder(body), spec.format);
    TensorMap::Encoded map{};
    link_.call(Type::tensor_map, body)
        ->answer.copy(reinterpret_cast<char*>(map.data()), map.size());
    return map;
  }

  std::shared_ptr<detail::Stopwatch> start_profile(std::size_t device,
                                                   detail::Tenant* /*tenant*/) override {
    return std::make_shared<RemoteStopwatch>(shared_from_this(), link_,
                                             tell(Type::start_profile, device)->serial, device);
  }
  Completion* end_profile(detail::Stopwatch& stopwatch) override {
    const auto& own = static_cast<const RemoteStopwatch&>(stopwatch);
    return post(Type::end_profile, own.device, true, own.handle.number);
  }

  Completion* transfer(Side side, std::uint64_t id, View view, const TransferOptions& options,
                       detail::Tenant* /*tenant*/) override {
    return link_
        .post(operation(side == Side::send ? Type::send : Type::receive, view.memory->device),
              half_body(link_, id, view, options), true)
        .release();
  }

  Completion* copy(View from, View to, const TransferOptions& options,
                   detail::Tenant* /*tenant*/) override {
    RequestPtr request = operation(Type::copy, to.memory->device);
    if (from.memory->device != to.memory->device) request->other_devices = {from.memory->device};
    return link_
        .post(std::move(request), copy_body(link_, from, to, options),
              from.layout != nullptr || to.layout != nullptr || !options.peer.empty())
        .release();
  }

  std::shared_ptr<detail::Planned> plan(std::vector<detail::Call> calls) override {
    return make_plan(shared_from_this(), link_, std::move(calls));
  }

  Completion* message(Side side, std::uint64_t id, std::span<const std::byte> bytes,
                      const MessageOptions& options, detail::Tenant* /*tenant*/) override {
    return post(side == Side::send ? Type::send_message : Type::receive_message, Request::no_device,
                true, id, options.peer, options.timeout, text_of(bytes));
  }

  std::uint64_t expose(std::string_view name, View view, const ExposeOptions& options,
                       detail::Tenant* /*tenant*/) override {
    refuse_stream(options.stream);
    return ask<std::uint64_t>(Type::expose, name, options.writable, ref_of(link_, view),
                              manifest_of(view));
  }
  Completion* withdraw(std::uint64_t exposure, detail::Tenant* /*tenant*/) override {
    return post(Type::withdraw, Request::no_device, true, exposure);
  }
  Completion* look_up(std::string_view peer, std::string_view name, Timeout timeout,
                      detail::Tenant* /*tenant*/) override {
    return post(Type::remote, Request::no_device, true, peer, name, timeout);
  }
  Completion* access(Side side, View own, detail::RemoteView remote, const Manifest* theirs,
                     const AccessOptions& options, detail::Tenant* /*tenant*/) override {
    const std::string body = access_body(link_, own, remote, theirs, options);
    return link_
        .post(operation(side == Side::send ? Type::put : Type::get, own.memory->device), body, true)
        .release();
  }

  bool wait_on(Completion& /*operation*/, Stream /*stream*/, Time /*deadline*/) override {
    refuse_on_node("wait_on: a stream", "call get()");
  }

  bool enqueue_wait(Completion& /*operation*/, Stream /*stream*/, Time /*deadline*/,
                    const std::function<void(const Failure&)>& /*before_release*/) override {
    refuse_on_node("a stream", "call get()");
  }

  bool cancel(Completion& half) override {
    bool cancelled = false;
    if (!half.settled())
      attempt([&] { cancelled = ask<bool>(Type::cancel, static_cast<Request&>(half).serial); });
    return cancelled;
  }

  void dispose(Completion* request) noexcept override { delete request; }
  void sync(std::size_t device) override {
    link_.sync(device);
    // It may have been a partner's device. A lost one refuses even an empty buffer.
    if (link_.has_seen_a_loss() && link_.is_open()) allocate(device, 0, {});
  }
  void close() override { link_.close(); }

 private:
  template <class... Values>
  RequestPtr tell(Type type, const Values&... values) const {
    return link_.call(type, encoded(values...));
  }

  template <class Result, class... Values>
  [[nodiscard]] Result ask(Type type, const Values&... values) const {
    return Decoder(tell(type, values...)->answer).template next<Result>();
  }

  static RequestPtr operation(Type type, std::size_t device) {
    RequestPtr request(new Request);
    request->type = type;
    request->device = device;
    return request;
  }

  template <class... Values>
  Completion* post(Type type, std::size_t device, bool confirmed, const Values&... values) {
    return link_.post(operation(type, device), encoded(values...), confirmed).release();
  }

  Completion* read_to(std::unique_ptr<Request::Landing> landing, std::size_t device,
                      std::span<const View> parts, Stream stream) {
    refuse_stream(stream);
    std::vector<Ref> refs;
    bool is_scattered = false;
    for (const View& part : parts) {
      refs.push_back(ref_of(link_, part));
      is_scattered |= part.layout != nullptr;
    }
    RequestPtr request = operation(Type::read, device);
    request->landing = std::move(landing);
    return link_.post(std::move(request), encoded(device, refs), is_scattered).release();
  }

  std::shared_ptr<detail::Memory> memory_from(const Request& made) {
    std::size_t device = 0;
    Address start = 0;
    std::uint64_t bytes = 0;
    bool in_host_memory = false;
    Decoder{made.answer}(device, start, bytes, in_host_memory);
    if (device >= devices_.size()) raise(Errc::peer_lost, "the node named a device that it lacks");
    return std::make_shared<RemoteMemory>(shared_from_this(), link_, made.serial, device,
                                          Extent{start, start + bytes}, in_host_memory);
  }

  std::shared_ptr<detail::Program> program_from(const Request& made) {
    return std::make_shared<RemoteProgram>(shared_from_this(), link_, made.serial);
  }

  mutable Link link_;
  std::string address_;
  Alignment alignment_;
  std::uint64_t piece_limit_ = 0;
  std::vector<DeviceInfo> devices_;
};

}  // namespace

std::shared_ptr<detail::Service> open_remote(std::string_view url, const ConnectOptions& options) {
  return std::shared_ptr<RemoteService>(new RemoteService(url, options),
                                        [](RemoteService* service) {
                                          if (!service->forked()) delete service;
                                        });
}

std::string fetch_status(std::string_view url, const ConnectOptions& options) {
  std::string of_runtime;
  std::unique_ptr<net::Pipe> pipe = dial(url, options, &of_runtime);
  if (!of_runtime.empty()) return of_runtime;
  Link link(std::move(pipe), std::string(url));
  describe(link, {});
  return link.call(Type::status)->answer;
}

}  // namespace peerlane::client
