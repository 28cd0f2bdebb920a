#include "runtime/launch_calls.hpp"

#include "runtime/dependency_token.hpp"

namespace peerlane::runtime {

/// Each launch writes a byte of the token that is its own, and the end reads them all.
struct Profile {
  Profile(Scheduler& scheduler, DeviceState& device, Tenant* owner)
      : tenant(owner), token(scheduler, device) {}

  void cover(LaunchOperation& launch) {
    const std::uint64_t own = launches++ % DependencyToken::size;
    token.touch(launch, {own, own + 1}, false, true);
    launch.prepared.make_extras().profiles.push_back(clocks);
  }

  Tenant* const tenant;  ///< It times only the launches of this one.
  const DependencyToken token;
  const std::shared_ptr<device::Clocks> clocks = std::make_shared<device::Clocks>();
  std::uint64_t launches = 0;
};

namespace {

struct LocalStopwatch final : detail::Stopwatch {
  LocalStopwatch(std::shared_ptr<detail::Service> owner, LocalDevice& on,
                 std::shared_ptr<Profile> started)
      : Stopwatch(std::move(owner)), device(on), profile(std::move(started)) {}
  ~LocalStopwatch() override {
    if (service->forked()) {
      abandon(profile);
    } else {
      device.profiles.close(profile);
    }
  }

  LocalDevice& device;
  std::shared_ptr<Profile> profile;
};

}  // namespace

bool LaunchCalls::prepare(LaunchOperation& launch, const detail::LaunchRequest& request) {
  const bool is_checked = launch.device.server.launcher.prepare(
      launch.prepared, *static_cast<LocalProgram&>(request.program).program, request.entry,
      request.shape, request.grid != nullptr, request.operands);
  launch.overlaps = launch.prepared.geometry.programmatic;
  return is_checked;
}

void LaunchCalls::declare(LaunchOperation& launch, const detail::LaunchRequest& request,
                          std::uint64_t view_pieces) {
  const Dim3& grid = request.shape.grid;
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  for (const detail::Operand& operand : request.operands) {
    // A grid from a buffer may turn out empty, and leave even an output as it was.
    if (operand.touched.memory != nullptr)
      touch(launch, operand.touched, operand.reads || request.grid != nullptr, operand.writes,
            view_pieces);
  }
}

Operation* LaunchCalls::launch(LocalDevice& device, const detail::LaunchRequest& request,
                               Tenant* tenant) {
  auto launch = store_.make<LaunchOperation>(device);
  Preparation preparation = scheduler_.prepare(device, request.shape.stream, tenant);
  attempt_step(preparation, [&] {
    if (prepare(*launch, request)) add_bounds_checks(*launch);
  });
  declare(*launch, request, view_pieces_);
  const auto open = device.profiles.hold([&](Profile& profile) {
    if (profile.tenant == tenant) profile.cover(*launch);
  });
  if (request.grid != nullptr && !preparation.failure)
    return submit_after_read(std::move(launch), *request.grid, std::move(preparation));
  return scheduler_.submit(std::move(launch), std::move(preparation));
}

void LaunchCalls::add_bounds_checks(LaunchOperation& launch) {
  memory::HostBlock block =
      host_block(scheduler_, launch.device, device::Launcher::bytes_to_attach(launch.prepared));
  if (!block.pinned) {
    raise(Errc::out_of_memory,
          "a checked launch reports through pinned memory, and there is no room; raise "
          "limits.pinned_pool_bytes");
  }
  device::Launcher::attach(launch.prepared, std::move(block.data));
  launch.inspected = true;
}

Operation* LaunchCalls::submit_after_read(Draft<LaunchOperation> launch, detail::View grid,
                                          Preparation preparation) {
  const DependencyToken token(scheduler_, launch->device);
  auto read = memory_.draft_read(grid);
  read->name = "read of a grid";
  token.touch(*read, {0, 1}, false, true);
  attempt_step(preparation, [&] { memory_.give_block(*read); });
  launch->prepared.extras->grid = read->block;
  token.touch(*launch, {0, 1}, true, false);
  launch->waits_on_host = true;
  return scheduler_.submit_steps(std::move(read), std::move(launch), std::move(preparation));
}

std::shared_ptr<detail::Stopwatch> LaunchCalls::start_profile(
    std::shared_ptr<detail::Service> service, LocalDevice& device, Tenant* tenant) {
  auto profile = std::make_shared<Profile>(scheduler_, device, tenant);
  auto stopwatch = std::make_shared<LocalStopwatch>(std::move(service), device, profile);
  device.profiles.open(std::move(profile));
  return stopwatch;
}

Operation* LaunchCalls::end_profile(detail::Stopwatch& stopwatch) {
  auto& local = static_cast<LocalStopwatch&>(stopwatch);
  if (!local.device.profiles.close(local.profile))
    raise(Errc::invalid_argument,
          "the profile has ended already; keep the future of its first end()");
  auto end = store_.make<ProfileEnd>(local.device, local.profile->clocks);
  local.profile->token.touch(*end, {0, DependencyToken::size}, true, false);
  return scheduler_.submit(std::move(end),
                           scheduler_.prepare(local.device, {}, local.profile->tenant));
}

}  // namespace peerlane::runtime
