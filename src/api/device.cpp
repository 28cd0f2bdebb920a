#include <peerlane/device.hpp>

#include <boost/container/small_vector.hpp>
#include <limits>

#include "api/handles.hpp"

namespace peerlane {
namespace {

using detail::Handles;
using detail::named;
using detail::usable;
using detail::View;

detail::Operand resolve(const detail::Argument& argument, const Device& device) {
  detail::Operand operand{.kind = argument.kind, .size = argument.size, .value = argument.value};
  if (argument.passed == nullptr) return operand;
  const View passed = Handles::view(*argument.passed, device);
  operand.passed = passed.extent.begin;
  operand.touched = passed;
  operand.reads = argument.reads;
  operand.writes = argument.writes;
  if (argument.touched == argument.passed) return operand;
  // The passed buffer's memory is what stays alive, even if the view came through another wrap.
  operand.touched.extent = Handles::view(*argument.touched, device).extent;
  if (!operand.touched.extent.empty() && !passed.extent.contains(operand.touched.extent)) {
    raise(Errc::invalid_argument, "the view lies outside the buffer; make it with buffer.slice()");
  }
  return operand;
}

}  // namespace

DeviceInfo Device::info() const {
  return named("info", [&] { return usable(service_, "Device").info(index_); });
}

std::size_t Device::index() const {
  named("index", [&] { usable(service_, "Device"); });
  return index_;
}

Buffer Device::allocate(std::uint64_t bytes) const {
  return named("allocate", [&] {
    return Handles::buffer(usable(service_, "Device").allocate(index_, bytes), bytes);
  });
}

Buffer Device::wrap(void* address, std::uint64_t bytes, std::shared_ptr<const void> owner) const {
  return named("wrap", [&] {
    detail::Service& service = usable(service_, "Device");
    const Address start = address_of(address);
    if ((address == nullptr && bytes > 0) || bytes > std::numeric_limits<Address>::max() - start) {
      raise(Errc::invalid_argument,
            "there cannot be {} bytes at {:#x}; check the pointer and the size", bytes, start);
    }
    return Handles::buffer(service.wrap(index_, {start, start + bytes}, std::move(owner)), bytes);
  });
}

Future<void> Device::write(const Buffer& to, std::span<const std::byte> bytes,
                           const Options& options) const {
  return named("write", [&] {
    const View view = Handles::view(to, *this);
    if (bytes.size() != to.size()) {
      raise(Errc::size_mismatch, "{} bytes were given for a buffer of {}; slice them to one size",
            bytes.size(), to.size());
    }
    return Handles::future<Future<void>>(service_, service_->write(view, bytes, options.stream));
  });
}

Future<Bytes> Device::read(const Buffer& from, const Options& options) const {
  return named("read", [&] {
    const View view = Handles::view(from, *this);
    return Handles::future<Future<Bytes>>(service_, service_->read(view, options.stream));
  });
}

Future<void> Device::fill(const Buffer& to, std::span<const std::byte> pattern,
                          const Options& options) const {
  return named("fill", [&] {
    const View view = Handles::view(to, *this);
    if (pattern.empty() || 8 % pattern.size() != 0 || to.size() % pattern.size() != 0) {
      raise(Errc::invalid_argument,
            "a pattern of {} bytes cannot fill {}; use one of 1, 2, 4 or 8 bytes that divides the "
            "size",
            pattern.size(), to.size());
    }
    return Handles::future<Future<void>>(service_, service_->fill(view, pattern, options.stream));
  });
}

Future<void> Device::launch_erased(const Kernel& kernel, const Shape& shape,
                                   std::span<const detail::Argument> arguments) const {
  return named("launch", [&] {
    detail::Program& program = Handles::program(kernel, usable(service_, "Device"));
    boost::container::small_vector<detail::Operand, 16> operands;
    try {
      for (const detail::Argument& argument : arguments)
        operands.push_back(resolve(argument, *this));
    } catch (const Error& error) {
      raise(error.code(), "argument {}: {}", operands.size() + 1, error.what());
    }
    return Handles::future<Future<void>>(
        service_, service_->launch(index_, program, Handles::entry(kernel), shape,
                                   {operands.data(), operands.size()}));
  });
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
