#include "device/launcher.hpp"

#include <array>
#include <cstring>

#include "jit/launch_check.hpp"

namespace peerlane::device {

backend::Launch PreparedLaunch::plain() const {
  if (geometry.empty() || (extras && (extras->grid || !extras->profiles.empty()))) return {};
  return {kernel->function.get(), geometry, {arguments.data(), arguments.size()}};
}

void PreparedLaunch::check_bounds() const {
  const auto* const records =
      reinterpret_cast<const jit::BoundsViolation*>(extras->violations.get());
  if (const Failure violation = jit::find_violation(records, *kernel->function)) raise(violation);
}

bool Launcher::prepare(PreparedLaunch& launch, jit::Program& program, std::size_t entry,
                       const Shape& shape, bool late_grid,
                       std::span<const detail::Operand> operands) {
  launch.kernel = program.on(index_, loader_, entry);
  const backend::Function& function = *launch.kernel->function;
  if (late_grid) {
    launch.make_extras().shape = shape;
    launch.extras->shape.grid = 0;
  }
  launch.geometry =
      jit::check_shape(late_grid ? launch.extras->shape : shape, context_.info(), function);
  launch.arguments.resize(jit::packed_size(function));
  return jit::pack_arguments(operands, function, launch.arguments.data());
}

void Launcher::attach(PreparedLaunch& launch, std::shared_ptr<std::byte> records) {
  jit::attach(reinterpret_cast<jit::BoundsViolation*>(records.get()), *launch.kernel->function,
              launch.arguments.data());
  launch.make_extras().violations = std::move(records);
}

void Launcher::issue(PreparedLaunch& launch, backend::Stream& stream) const {
  auto& [kernel, geometry, arguments, extras] = launch;
  if (extras && extras->grid) {
    std::array<std::uint32_t, 3> sizes{};
    std::memcpy(sizes.data(), extras->grid.get(), sizeof sizes);
    extras->shape.grid = {sizes[0], sizes[1], sizes[2]};
    geometry = jit::check_shape(extras->shape, context_.info(), *kernel->function);
  }
  if (geometry.empty()) return;
  const backend::Launch plain{
      kernel->function.get(), geometry, {arguments.data(), arguments.size()}};
  if (!extras || extras->profiles.empty()) return stream.launch(plain);

  std::shared_ptr<const backend::Timestamp> before;
  for (const auto& clocks : extras->profiles) {
    if (clocks->contains(&stream)) continue;
    if (!before) before = stream.stamp();
    (*clocks)[&stream] = {before, before};
  }
  stream.launch(plain);
  const auto after = stream.stamp();
  for (const auto& clocks : extras->profiles) (*clocks)[&stream].last = after;
}

}  // namespace peerlane::device
