// Launches, and the ends of the profiles that time them.
#pragma once

#include <boost/container/small_vector.hpp>

#include "jit/program.hpp"
#include "runtime/local_memory.hpp"

namespace peerlane::runtime {

/// For each stream, its clock before a profile's first launch there and after the last. A stream
/// may hold other launches on either side. Guarded by its server's turn.
struct Readings {
  std::shared_ptr<const backend::Timestamp> first;
  std::shared_ptr<const backend::Timestamp> last;
};
using Clocks = std::map<const backend::Stream*, Readings>;

struct LaunchOperation final : Operation {
  /// What most launches have none of.
  struct Extras {
    std::shared_ptr<std::byte> violations;  ///< A `jit::BoundsViolation` for each parameter.
    std::shared_ptr<std::byte> grid;        ///< Where an earlier read puts the grid of `shape`.
    Shape shape;
    std::vector<std::shared_ptr<Clocks>> profiles;
  };

  explicit LaunchOperation(DeviceState& where) : Operation(where, Work::compute) {}
  [[nodiscard]] std::string describe() const override;
  void issue(backend::Stream& stream) override;
  [[nodiscard]] backend::Launch launch() const override;
  void inspect() override;
  std::shared_ptr<const void> conclude(Time now) override;

  Extras& make_extras() {
    if (!extras) extras = std::make_unique<Extras>();
    return *extras;
  }

  std::shared_ptr<const jit::Loaded> kernel;
  backend::Geometry geometry;
  boost::container::small_vector<std::byte, 64> arguments;
  std::unique_ptr<Extras> extras;
};

/// Reads a profile's clocks once its launches have finished.
struct ProfileEnd final : Operation {
  ProfileEnd(DeviceState& where, std::shared_ptr<Clocks> read);
  [[nodiscard]] std::string describe() const override { return "end of a profile"; }
  void stage(const device::Endpoint::Done& done) override;
  std::shared_ptr<const void> conclude(Time /*now*/) override { return std::move(clocks); }
  [[nodiscard]] std::chrono::nanoseconds device_time() const override { return elapsed; }

  std::shared_ptr<Clocks> clocks;
  std::chrono::nanoseconds elapsed{};
};

}  // namespace peerlane::runtime
