#include <peerlane/device.hpp>

#include "api/handles.hpp"

namespace peerlane {

using detail::Handles;
using detail::named;
using detail::usable;

DeviceInfo Device::info() const {
  return named("info", [&] { return usable(service_, "Device").info(index_); });
}

std::size_t Device::index() const {
  named("index", [&] { usable(service_, "Device"); });
  return index_;
}

Transfer Handles::transfer(const Device& device, Side side, std::uint64_t id, const Buffer& buffer,
                           const Manifest* manifest, const TransferOptions& options,
                           Tenant* tenant) {
  return named(side == Side::send ? "send" : "receive", [&] {
    View bytes = view(buffer, device);
    bytes.manifest = manifest;
    check(options);
    if (Recording* const recording = Recording::of(*device.service_))
      return recording->add<Transfer>(
          {Call::Half{side, id}, device.index_, {held(buffer, manifest)}, options});
    return future<Transfer>(device.service_,
                            device.service_->transfer(side, id, bytes, options, tenant));
  });
}

Transfer Device::send(std::uint64_t id, const Buffer& from, const TransferOptions& options) const {
  return Handles::transfer(*this, Side::send, id, from, nullptr, options);
}

Transfer Device::receive(std::uint64_t id, const Buffer& to, const TransferOptions& options) const {
  return Handles::transfer(*this, Side::receive, id, to, nullptr, options);
}

void Device::sync() const {
  detail::Service& service = usable(service_, "Device");
  named("sync", [&] { detail::Recording::refused_by(service); });
  service.sync(index_);
}

}  // namespace peerlane
