// Launches, and the marks that time them.
#pragma once

#include <boost/container/small_vector.hpp>

#include "jit/program.hpp"
#include "runtime/operation.hpp"

namespace peerlane::runtime {

struct LaunchOperation final : Operation {
  /// What most launches have none of.
  struct Extras {
    std::shared_ptr<std::byte> trespasses;  ///< A `jit::Trespass` for each parameter.
    std::shared_ptr<std::byte> grid;        ///< Where an earlier read puts the grid of `shape`.
    Shape shape;
  };

  explicit LaunchOperation(DeviceState& where) : Operation(where, Work::compute) {}
  [[nodiscard]] std::string describe() const override;
  void issue(backend::Stream& stream) override;
  [[nodiscard]] backend::Launch launch() const override;
  void inspect() override;
  std::shared_ptr<const void> conclude() override;

  std::shared_ptr<const jit::Loaded> kernel;
  backend::Geometry geometry;
  boost::container::small_vector<std::byte, 64> arguments;
  std::unique_ptr<Extras> extras;
};

/// The start or the end of a profile.
struct StampOperation final : Operation {
  /// Confined to the server's thread.
  struct Stamps {
    std::shared_ptr<const backend::Timestamp> start;
    std::shared_ptr<const backend::Timestamp> end;
  };

  StampOperation(DeviceState& where, std::shared_ptr<Stamps> shared, bool is_end);
  [[nodiscard]] std::string describe() const override;
  void issue(backend::Stream& stream) override;
  void inspect() override;
  std::shared_ptr<const void> conclude() override { return std::move(stamps); }
  [[nodiscard]] std::chrono::nanoseconds device_time() const override { return elapsed; }

  std::shared_ptr<Stamps> stamps;
  bool ends;
  std::chrono::nanoseconds elapsed{};
};

}  // namespace peerlane::runtime
