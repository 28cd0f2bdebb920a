// Launches, their arguments and their profiles.
#include <boost/container/small_vector.hpp>

#include "api/handles.hpp"

namespace peerlane {
namespace {

using detail::Handles;
using detail::named;
using detail::usable;
using detail::View;

void resolve(const detail::Argument& argument, const Device& device, detail::Operand& operand) {
  operand.kind = argument.kind;
  operand.size = argument.size;
  operand.value = argument.value;
  if (argument.passed == nullptr) return;

  const View passed = Handles::view(*argument.passed, device);
  if (passed.layout != nullptr) {
    raise(Errc::invalid_argument,
          "a scattered view is not a pointer; pass its parent, as in(parent, view) or out(parent, "
          "view)");
  }
  operand.passed = passed.extent;
  operand.touched = passed;
  operand.reads = argument.reads;
  operand.writes = argument.writes;
  operand.element = argument.element;
  if (argument.touched == argument.passed) return;

  // The passed buffer's memory is what stays alive, even if the view came through another wrap.
  operand.touched = Handles::view(*argument.touched, device);
  operand.touched.memory = passed.memory;
  detail::check_within(operand.touched, passed.extent);
  operand.tensor = argument.tensor;
}

detail::Call recorded(const Device& device, detail::Call::Launch launch, const Buffer* grid,
                      std::span<const detail::Argument> arguments,
                      std::span<const detail::Operand> operands) {
  const auto own = std::make_shared<detail::Call::Launch::Arguments>();
  own->operands.assign(operands.begin(), operands.end());
  own->values.reserve(operands.size());
  own->tensors.reserve(operands.size());
  launch.arguments = own;
  const Stream stream = launch.shape.stream;
  detail::Call call{std::move(launch), device.index(), {}, {stream}};
  for (const detail::Argument& argument : arguments) {
    detail::Operand& operand = own->operands[call.views.size()];
    detail::HeldView& view = call.views.emplace_back();
    if (operand.value != nullptr)
      operand.value =
          own->values.emplace_back(static_cast<const char*>(operand.value), operand.size).data();
    if (operand.tensor != nullptr) operand.tensor = &own->tensors.emplace_back(*operand.tensor);
    if (argument.passed == nullptr) continue;
    view = Handles::held(*argument.touched);
    view.memory = Handles::memory(*argument.passed);
  }
  if (grid != nullptr) call.views.push_back(Handles::held(*grid));
  return call;
}

}  // namespace

void detail::check_within(View touched, Extent passed) {
  if (touched.extent.empty() ||
      passed.contains(
          touched.layout != nullptr
              ? touched.layout->footprint(touched.memory->service->piece_limit()).area.bounds
              : touched.extent))
    return;
  raise(Errc::invalid_argument, "the view lies outside the buffer; make it of that buffer");
}

Future<void> Handles::launch(const Device& device, const Kernel& kernel, const Buffer* grid,
                             const Shape& shape, std::span<const Argument> arguments,
                             Tenant* tenant) {
  return named("launch", [&] {
    detail::Program& program = Handles::program(kernel, usable(device.service_, "Device"));
    boost::container::small_vector<detail::Operand, 16> operands;
    try {
      for (const detail::Argument& argument : arguments)
        resolve(argument, device, operands.emplace_back());
    } catch (const Error& error) {
      raise(error.code(), "argument {}: {}", operands.size(), error.what());
    }
    View sizes;
    if (grid != nullptr) {
      sizes = Handles::view(*grid, device);
      if (grid->size() != 12 || shape.grid != Dim3{}) {
        raise(Errc::invalid_argument,
              "the grid's buffer has {} bytes; give it 12, for three 32-bit numbers, and leave "
              "`.grid` out",
              grid->size());
      }
    }
    if (Recording* const recording = Recording::of(*device.service_))
      return recording->add<Future<void>>(
          recorded(device, {kernel.program_, kernel.entry_, shape, {}}, grid, arguments,
                   {operands.data(), operands.size()}));
    return Handles::future<Future<void>>(
        device.service_, device.service_->launch(device.index_,
                                                 {program,
                                                  Handles::entry(kernel),
                                                  shape,
                                                  {operands.data(), operands.size()},
                                                  grid != nullptr ? &sizes : nullptr},
                                                 tenant));
  });
}

Future<void> Device::launch_erased(const Kernel& kernel, const Buffer* grid, const Shape& shape,
                                   std::span<const detail::Argument> arguments) const {
  return Handles::launch(*this, kernel, grid, shape, arguments);
}

TensorMap Device::tensor_map(const Buffer& buffer, const TensorMapSpec& spec) const {
  return named("tensor_map", [&] {
    const View view = Handles::view(buffer, *this);
    if (!buffer.contiguous())
      raise(Errc::invalid_argument,
            "the buffer is a scattered view; pass its parent, with `.strides`");
    TensorMap map;
    map.encoded_ = service_->tensor_map(view, spec);
    map.buffer_ = buffer;
    return map;
  });
}

Profile Device::start_profile() const { return Handles::start_profile(*this, nullptr); }

Profile Handles::start_profile(const Device& device, Tenant* tenant) {
  return named("start_profile", [&] {
    Profile profile;
    profile.stopwatch_ = Recording::refused_by(usable(device.service_, "Device"))
                             .start_profile(device.index_, tenant);
    return profile;
  });
}

Future<std::chrono::nanoseconds> Profile::end() const {
  return named("end", [&] {
    const auto service = stopwatch_ ? stopwatch_->service : nullptr;
    return Handles::future<Future<std::chrono::nanoseconds>>(
        service,
        detail::Recording::refused_by(usable(service, "Profile")).end_profile(*stopwatch_));
  });
}

}  // namespace peerlane
