// Launches and profiles.
#include "jit/arguments.hpp"
#include "jit/launch_check.hpp"
#include "runtime/calls.hpp"
#include "runtime/dependency_token.hpp"

namespace peerlane::runtime {

/// Each launch writes a byte of the token that is its own, and the end reads them all.
struct Profile {
  Profile(Scheduler& scheduler, DeviceState& device) : token(scheduler, device) {}

  void cover(LaunchOperation& launch) {
    if (Tenant::current != tenant) return;
    const std::uint64_t own = launches++ % DependencyToken::size;
    token.touch(launch, {own, own + 1}, false, true);
    launch.make_extras().profiles.push_back(clocks);
  }

  const Tenant* const tenant = Tenant::current;
  const DependencyToken token;
  const std::shared_ptr<Clocks> clocks = std::make_shared<Clocks>();
  std::uint64_t launches = 0;
};

namespace {

struct LocalStopwatch final : detail::Stopwatch {
  LocalStopwatch(std::shared_ptr<detail::Service> owner, DeviceState& on,
                 std::shared_ptr<Profile> started)
      : Stopwatch(std::move(owner)), device(on), profile(std::move(started)) {}
  ~LocalStopwatch() override {
    if (service->forked()) {
      abandon(profile);
    } else {
      device.profiles.close(profile);
    }
  }

  DeviceState& device;
  std::shared_ptr<Profile> profile;
};

}  // namespace

Operation* Calls::launch(DeviceState& device, const detail::LaunchRequest& request) {
  auto launch = store_.make<LaunchOperation>(device);
  const Shape& shape = request.shape;
  Preparation preparation = gate_on(device, shape.stream);
  prepare(preparation, [&] {
    launch->kernel = static_cast<LocalProgram&>(request.program)
                         .program->on(device.index, device.loader, request.entry);
    const backend::Function& function = *launch->kernel->function;
    if (request.grid != nullptr) {
      launch->make_extras().shape = shape;
      launch->extras->shape.grid = 0;
    }
    launch->geometry = jit::check_shape(launch->extras ? launch->extras->shape : shape,
                                        device.context->info(), function);
    launch->overlaps = launch->geometry.programmatic;
    launch->arguments.resize(jit::packed_size(function));
    if (jit::pack_arguments(request.operands, function, launch->arguments.data()))
      add_bounds_checks(*launch);
  });
  if (shape.grid.x != 0 && shape.grid.y != 0 && shape.grid.z != 0) {
    for (const detail::Operand& operand : request.operands) {
      // A grid from a buffer may turn out empty, and leave even an output as it was.
      if (operand.touched.memory != nullptr)
        touch(*launch, operand.touched, operand.reads || request.grid != nullptr, operand.writes,
              view_pieces_);
    }
  }
  const auto open = device.profiles.hold([&](Profile& profile) { profile.cover(*launch); });
  if (request.grid != nullptr && !preparation.failure)
    return submit_after_read(std::move(launch), *request.grid, std::move(preparation));
  return scheduler_.submit(std::move(launch), std::move(preparation));
}

void Calls::add_bounds_checks(LaunchOperation& launch) {
  const backend::Function& function = *launch.kernel->function;
  memory::HostBlock block =
      host_block(launch.device, function.parameters.size() * sizeof(jit::BoundsViolation));
  if (!block.pinned) {
    raise(Errc::out_of_memory,
          "a checked launch reports through pinned memory, and there is no room; raise "
          "limits.pinned_pool_bytes");
  }
  jit::attach(reinterpret_cast<jit::BoundsViolation*>(block.data.get()), function,
              launch.arguments.data());
  launch.make_extras().violations = std::move(block.data);
  launch.inspected = true;
}

Operation* Calls::submit_after_read(Draft<LaunchOperation> launch, View grid,
                                    Preparation preparation) {
  const DependencyToken token(scheduler_, launch->device);
  auto read = store_.make<HostCopyOperation>(launch->device, Work::download);
  read->name = "read of a grid";
  add_part(*read, grid);
  token.touch(*read, {0, 1}, false, true);
  prepare(preparation, [&] { give_block(*read); });
  launch->extras->grid = read->block;
  token.touch(*launch, {0, 1}, true, false);
  launch->waits_on_host = true;
  return scheduler_.submit_steps(std::move(read), std::move(launch), std::move(preparation));
}

std::shared_ptr<detail::Stopwatch> Calls::start_profile(std::shared_ptr<detail::Service> service,
                                                        DeviceState& device) {
  auto profile = std::make_shared<Profile>(scheduler_, device);
  auto stopwatch = std::make_shared<LocalStopwatch>(std::move(service), device, profile);
  device.profiles.open(std::move(profile));
  return stopwatch;
}

Operation* Calls::end_profile(detail::Stopwatch& stopwatch) {
  auto& local = static_cast<LocalStopwatch&>(stopwatch);
  if (!local.device.profiles.close(local.profile))
    raise(Errc::invalid_argument,
          "the profile has ended already; keep the future of its first end()");
  auto end = store_.make<ProfileEnd>(local.device, local.profile->clocks);
  local.profile->token.touch(*end, {0, DependencyToken::size}, true, false);
  return scheduler_.submit(std::move(end), gate_on(local.device, {}));
}

}  // namespace peerlane::runtime
