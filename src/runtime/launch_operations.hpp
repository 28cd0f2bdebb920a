// Launches, and the ends of the profiles that time them.
#pragma once

#include "runtime/local_memory.hpp"

namespace peerlane::runtime {

struct LaunchOperation final : Operation {
  explicit LaunchOperation(DeviceState& where) : Operation(where, Work::compute) {}
  [[nodiscard]] std::string describe() const override {
    return prepared.kernel ? "launch of " + prepared.kernel->entry : "launch";
  }
  void issue(backend::Stream& stream) override { device.server.launcher.issue(prepared, stream); }
  [[nodiscard]] backend::Launch launch() const override { return prepared.plain(); }
  void inspect() override { prepared.check_bounds(); }
  std::shared_ptr<const void> conclude(Time /*now*/) override {
    prepared.kernel.reset();
    // Events are the driver's to free.
    if (prepared.extras && !prepared.extras->profiles.empty()) return std::move(prepared.extras);
    prepared.extras.reset();
    return {};
  }

  device::PreparedLaunch prepared;
};

/// Reads a profile's clocks once its launches have finished.
struct ProfileEnd final : Operation {
  ProfileEnd(DeviceState& where, std::shared_ptr<device::Clocks> read)
      : Operation(where, Work::compute), clocks(std::move(read)) {
    starts = Start::when_finished;
  }
  [[nodiscard]] std::string describe() const override { return "end of a profile"; }
  void drive(const device::Done& done) override {
    device.server.post([this, done] {
      done(attempt([&] {
        for (const auto& [one, start] : *clocks) {
          for (const auto& [other, end] : *clocks)
            elapsed = std::max(elapsed, end.last->since(*start.first));
        }
      }));
    });
  }
  std::shared_ptr<const void> conclude(Time /*now*/) override { return std::move(clocks); }
  [[nodiscard]] std::chrono::nanoseconds device_time() const override { return elapsed; }

  std::shared_ptr<device::Clocks> clocks;
  std::chrono::nanoseconds elapsed{};
};

}  // namespace peerlane::runtime
