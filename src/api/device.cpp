#include <peerlane/device.hpp>

#include "api/handles.hpp"

namespace peerlane {

using detail::Handles;
using detail::named;
using detail::usable;
using detail::View;

DeviceInfo Device::info() const {
  return named("info", [&] { return usable(service_, "Device").info(index_); });
}

std::size_t Device::index() const {
  named("index", [&] { usable(service_, "Device"); });
  return index_;
}

Transfer Device::send(std::uint64_t id, const Buffer& from, const TransferOptions& options) const {
  return named("send", [&] {
    const View view = Handles::view(from, *this);
    detail::check(options);
    return Handles::future<Transfer>(service_, service_->transfer(Side::send, id, view, options));
  });
}

Transfer Device::receive(std::uint64_t id, const Buffer& to, const TransferOptions& options) const {
  return named("receive", [&] {
    const View view = Handles::view(to, *this);
    detail::check(options);
    return Handles::future<Transfer>(service_,
                                     service_->transfer(Side::receive, id, view, options));
  });
}

void Device::sync() const { usable(service_, "Device").sync(index_); }

}  // namespace peerlane
