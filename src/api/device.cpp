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

void Device::sync() const { usable(service_, "Device").sync(index_); }

}  // namespace peerlane
