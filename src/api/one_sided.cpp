#include <peerlane/one_sided.hpp>

#include "api/handles.hpp"
#include "views/views.hpp"

namespace peerlane {

using detail::Handles;
using detail::named;
using detail::RemoteView;

namespace {

/// `make` gets the parent's bytes, and the limit on pieces.
template <class Make>
Remote view_of(const Remote& parent, const char* call, Make make) {
  return named(call, [&] {
    RemoteView view = Handles::view(parent);
    view.bytes = make(view.bytes, Handles::service(parent)->piece_limit());
    return Handles::remote(Handles::service(parent), std::move(view));
  });
}

std::shared_ptr<const detail::Exposed> exposed_by(const Remote& remote, const char* call) {
  return named(call, [&] { return Handles::view(remote).exposed; });
}

/// A manifest may be null.
void check_ends(const Manifest* from, std::uint64_t from_bytes, const Manifest* to,
                std::uint64_t to_bytes) {
  static const Manifest unknown;
  if (const Failure refusal = check_fit(from != nullptr ? *from : unknown, from_bytes,
                                        to != nullptr ? *to : unknown, to_bytes))
    raise(refusal);
}

}  // namespace

Remote Handles::remote(std::shared_ptr<Service> service, RemoteView view) {
  Remote remote;
  remote.service_ = std::move(service);
  remote.exposed_ = std::move(view.exposed);
  remote.size_ = view.bytes.size();
  if (remote.size_ == 0) return remote;
  if (const Rows first = view.bytes.rows_at(0); first.width == remote.size_) {
    remote.offset_ = first.begin;
    return remote;
  }
  // An access takes its table along, so a small part must not keep that of the whole.
  if (const std::uint64_t listed = view.bytes.pattern->places.size();
      view.bytes.runs() < listed / 2) {
    ViewBuilder builder(listed);
    builder.add(view.bytes, false);
    view.bytes = std::move(builder).finish();
  }
  remote.layout_ = std::make_shared<const Layout>(std::move(view.bytes), nullptr);
  return remote;
}

RemoteView Handles::view(const Remote& remote) {
  usable(remote.service_, "Remote");
  return {remote.exposed_, remote.layout_
                               ? remote.layout_->selection
                               : Selection{{remote.offset_, remote.offset_ + remote.size_}}};
}

std::string Remote::peer() const { return exposed_by(*this, "peer")->peer; }
std::string Remote::name() const { return exposed_by(*this, "name")->name; }
bool Remote::writable() const { return exposed_by(*this, "writable")->writable; }
std::uint64_t Remote::incarnation() const { return exposed_by(*this, "incarnation")->incarnation; }

Remote Remote::slice(std::uint64_t offset, std::uint64_t bytes) const {
  detail::check_slice(offset, bytes, size());
  return view_of(*this, "slice", [&](const Selection& parent, std::uint64_t) {
    return parent.part(offset, bytes);
  });
}

Remote Remote::strided(const std::vector<std::uint64_t>& shape,
                       const std::vector<std::int64_t>& byte_strides, std::uint64_t element_bytes,
                       std::uint64_t origin) const {
  return view_of(*this, "strided", [&](const Selection& parent, std::uint64_t limit) {
    return strided_view(parent, shape, byte_strides, element_bytes, origin, limit);
  });
}

Remote Remote::blocks(std::uint64_t block_bytes, std::vector<std::uint64_t> indices) const {
  return view_of(*this, "blocks", [&](const Selection& parent, std::uint64_t limit) {
    return blocks_view(parent, block_bytes, std::move(indices), limit);
  });
}

Remote Remote::ranges(const std::vector<std::uint64_t>& offsets,
                      const std::vector<std::uint64_t>& sizes) const {
  return view_of(*this, "ranges", [&](const Selection& parent, std::uint64_t limit) {
    return ranges_view(parent, offsets, sizes, limit);
  });
}

Remote concat(std::span<const Remote> views) {
  if (views.empty())
    raise(Errc::invalid_argument, "concat: there are no views, and so no exposure; give one");
  if (views.size() == 1) return views[0];
  return view_of(views[0], "concat", [&](const Selection&, std::uint64_t limit) {
    const RemoteView first = Handles::view(views[0]);
    ViewBuilder builder(limit);
    for (const Remote& each : views) {
      const RemoteView view = Handles::view(each);
      if (view.exposed->id != first.exposed->id)
        raise(Errc::invalid_argument,
              "views 0 and {} are of different exposures; have their owner expose the two as one "
              "buffer, or move them separately",
              &each - views.data());
      builder.add(view.bytes, true);
    }
    return std::move(builder).finish();
  });
}

Exposure Handles::expose(const Runtime& runtime, std::string_view name, const Buffer& buffer,
                         const Manifest* manifest, const ExposeOptions& options, Tenant* tenant) {
  return named("expose", [&] {
    View bytes = view(buffer, service(runtime));
    bytes.manifest = manifest;
    check_shared_name(name);
    Exposure exposure;
    exposure.id_ = Recording::refused_by(service(runtime)).expose(name, bytes, options, tenant);
    exposure.service_ = runtime.service_;
    return exposure;
  });
}

Exposure Runtime::expose(std::string_view name, const Buffer& buffer,
                         const ExposeOptions& options) const {
  return Handles::expose(*this, name, buffer, nullptr, options, nullptr);
}

Future<void> Exposure::withdraw() const {
  return named("withdraw", [&] {
    return Handles::future<Future<void>>(
        service_,
        detail::Recording::refused_by(detail::usable(service_, "Exposure")).withdraw(id_, nullptr));
  });
}

Future<Remote> Handles::remote(const Runtime& runtime, std::string_view peer, std::string_view name,
                               const RemoteOptions& options, Tenant* tenant) {
  return named("remote", [&] {
    check_shared_name(name);
    check({.timeout = options.timeout});
    return future<Future<Remote>>(runtime.service_,
                                  service(runtime).look_up(peer, name, options.timeout, tenant));
  });
}

Future<Remote> Runtime::remote(std::string_view peer, std::string_view name,
                               const RemoteOptions& options) const {
  return Handles::remote(*this, peer, name, options, nullptr);
}

void Handles::check_destination(const Remote& remote) {
  if (const auto twice = remote.layout_
                             ? remote.layout_->footprint(remote.service_->piece_limit()).named_twice
                             : std::nullopt)
    raise(Errc::invalid_argument,
          "the destination names byte {} of the exposure twice; make its strides, indices or parts "
          "disjoint",
          *twice);
}

Transfer Handles::access(const Device& device, Side side, const Buffer& buffer, const Manifest* own,
                         const Remote& remote, const Manifest* theirs, const AccessOptions& options,
                         Tenant* tenant) {
  return named(side == Side::send ? "put" : "get", [&] {
    View bytes = view(buffer, device);
    bytes.manifest = own;
    RemoteView exposed = view(remote);
    Service& service = *device.service_;
    if (remote.service_.get() != &service)
      raise(Errc::invalid_argument,
            "the Remote belongs to another runtime; look it up in this one");
    check({.timeout = options.timeout});
    if (side == Side::receive) {
      check_ends(theirs, remote.size_, own, buffer.size());
    } else {
      if (!exposed.exposed->writable) raise(detail::read_only_failure(exposed.exposed->name));
      check_ends(own, buffer.size(), theirs, remote.size_);
      check_destination(remote);
    }
    if (Recording* const recording = Recording::of(service)) {
      Call::Access access{
          side, std::move(exposed), theirs != nullptr ? *theirs : Manifest{}, {}, {}};
      if (const auto& notify = options.notify) {
        access.notify_id = notify->id;
        access.notification.assign(reinterpret_cast<const char*>(notify->bytes.data()),
                                   notify->bytes.size());
      }
      return recording->add<Transfer>({std::move(access),
                                       device.index_,
                                       {held(buffer, own)},
                                       {options.stream, {}, options.timeout, options.route}});
    }
    return future<Transfer>(
        device.service_, service.access(side, bytes, std::move(exposed), theirs, options, tenant));
  });
}

Transfer Device::get(const Remote& from, const Buffer& to, const AccessOptions& options) const {
  return Handles::access(*this, Side::receive, to, nullptr, from, nullptr, options);
}

Transfer Device::put(const Buffer& from, const Remote& to, const AccessOptions& options) const {
  return Handles::access(*this, Side::send, from, nullptr, to, nullptr, options);
}

}  // namespace peerlane
