#include <peerlane/runtime.hpp>

#include "api/handles.hpp"
#include "backend/open.hpp"
#include "client/remote_service.hpp"
#include "runtime/local_service.hpp"

namespace peerlane {

using detail::Handles;
using detail::named;
using detail::usable;

std::vector<DeviceInfo> devices() { return backend::list(); }

Runtime::Runtime(const RuntimeOptions& options)
    : service_(named("Runtime", [&] { return runtime::open_local(options); })) {}

Runtime connect(std::string_view url, const ConnectOptions& options) {
  return named("connect", [&] { return Handles::runtime(client::open_remote(url, options)); });
}

Runtime& Runtime::operator=(Runtime&& other) noexcept {
  Runtime replaced(std::move(other));
  service_.swap(replaced.service_);
  return *this;
}

Runtime::~Runtime() {
  if (service_ && !service_->forked()) service_->close();
}

std::size_t Runtime::device_count() const { return usable(service_, "Runtime").device_count(); }

Device Runtime::device(std::size_t index) const {
  if (index >= device_count()) {
    raise(Errc::invalid_argument, "device: there is no device {}; this runtime has 0 to {}", index,
          device_count() - 1);
  }
  return Handles::device(service_, index);
}

Transfer Handles::copy(const Runtime& runtime, const Buffer& from, const Manifest* from_manifest,
                       const Buffer& to, const Manifest* to_manifest,
                       const TransferOptions& options, Tenant* tenant) {
  return named("copy", [&] {
    Service& own = service(runtime);
    check(options);
    View source = view(from, own);
    View target = view(to, own);
    source.manifest = from_manifest;
    target.manifest = to_manifest;
    if (Recording* const recording = Recording::of(own))
      return recording->add<Transfer>({Call::Copy{},
                                       target.memory->device,
                                       {held(from, from_manifest), held(to, to_manifest)},
                                       options});
    return future<Transfer>(runtime.service_, own.copy(source, target, options, tenant));
  });
}

Transfer Runtime::copy(const Buffer& from, const Buffer& to, const TransferOptions& options) const {
  return Handles::copy(*this, from, nullptr, to, nullptr, options);
}

RouteInfo Runtime::route(const Device& from, const Device& to) const {
  return named("route", [&] {
    const detail::Service& service = usable(service_, "Runtime");
    return service.route(Handles::index(from, service), Handles::index(to, service));
  });
}

std::string Runtime::address() const { return usable(service_, "Runtime").address(); }

void Runtime::add_peer(std::string_view name, std::string_view address) const {
  named("add_peer", [&] { usable(service_, "Runtime").add_peer(name, address); });
}

void Runtime::remove_peer(std::string_view name) const {
  named("remove_peer", [&] { usable(service_, "Runtime").remove_peer(name); });
}

std::vector<PeerInfo> Runtime::peers() const {
  return named("peers", [&] { return usable(service_, "Runtime").peers(); });
}

Subscription Runtime::on_peer(std::function<void(const PeerInfo&)> callback) const {
  return named("on_peer", [&] {
    if (!callback) raise(Errc::invalid_argument, "the callback is empty; give one");
    return Handles::subscription(service_,
                                 usable(service_, "Runtime").on_peer(std::move(callback)));
  });
}

void Subscription::cancel() const {
  named("cancel", [&] { usable(service_, "Subscription").unsubscribe(id_); });
}

Future<void> Runtime::send_message(std::uint64_t id, std::span<const std::byte> bytes,
                                   const MessageOptions& options) const {
  return Handles::message<Future<void>>(*this, Side::send, id, bytes, options, nullptr);
}

MessageFuture Runtime::receive_message(std::uint64_t id, const MessageOptions& options) const {
  return Handles::message<MessageFuture>(*this, Side::receive, id, {}, options, nullptr);
}

void Runtime::keep(std::string_view name, const Buffer& buffer) const {
  Handles::keep(*this, name, buffer, nullptr);
}

void Handles::keep(const Runtime& runtime, std::string_view name, const Buffer& buffer,
                   Tenant* tenant) {
  named("keep", [&] {
    Service& service = Handles::service(runtime);
    const detail::View view = Handles::view(buffer, service);
    detail::check_shared_name(name);
    if (!buffer.contiguous())
      raise(Errc::invalid_argument, "the buffer is a scattered view; keep its parent");
    service.keep(name, {Handles::memory(buffer), view.extent}, tenant);
  });
}

Buffer Runtime::open(std::string_view name) const {
  return named("open", [&] {
    const detail::Kept kept = usable(service_, "Runtime").open(name);
    return Handles::buffer(kept.memory, kept.memory->extent.size())
        .slice(kept.extent.begin - kept.memory->extent.begin, kept.extent.size());
  });
}

void Runtime::drop(std::string_view name) const {
  named("drop", [&] { usable(service_, "Runtime").drop(name); });
}

std::vector<Pending> Runtime::pending() const { return usable(service_, "Runtime").pending(); }

void Runtime::forget(std::uint64_t id, std::string_view peer) const {
  named("forget", [&] {
    detail::Recording::refused_by(usable(service_, "Runtime")).forget(id, peer, nullptr);
  });
}

Stats Runtime::stats() const { return usable(service_, "Runtime").stats(); }

std::string Runtime::start_trace(std::string_view path) const {
  return named("start_trace", [&] { return usable(service_, "Runtime").start_trace(path); });
}

void Runtime::stop_trace() const {
  named("stop_trace", [&] { usable(service_, "Runtime").stop_trace(); });
}

void Runtime::close() {
  // A callback may destroy this handle while the call waits for it.
  const std::shared_ptr<detail::Service> service = service_;
  usable(service, "Runtime").close();
}

}  // namespace peerlane
