#include <peerlane/device.hpp>

#include <boost/container/small_vector.hpp>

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
  if (passed.layout != nullptr) {
    raise(Errc::invalid_argument,
          "a strided view is not a pointer; pass its parent, as in(parent, view) or out(parent, "
          "view)");
  }
  operand.passed = passed.extent.begin;
  operand.touched = passed;
  operand.reads = argument.reads;
  operand.writes = argument.writes;
  if (argument.touched == argument.passed) return operand;
  // The passed buffer's memory is what stays alive, even if the view came through another wrap.
  operand.touched = Handles::view(*argument.touched, device);
  operand.touched.memory = passed.memory;
  const detail::Layout* const layout = operand.touched.layout;
  if (!operand.touched.extent.empty() &&
      !passed.extent.contains(layout != nullptr ? layout->bounds() : operand.touched.extent)) {
    raise(Errc::invalid_argument,
          "the view lies outside the buffer; make it with buffer.slice() or buffer.strided()");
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
