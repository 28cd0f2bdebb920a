#pragma once

#include <peerlane/launch.hpp>

#include <boost/container/small_vector.hpp>
#include <map>
#include <memory>
#include <vector>

#include "jit/arguments.hpp"
#include "jit/program.hpp"

namespace peerlane::device {

/// For each stream, its clock before a profile's first launch there and after the last. A stream
/// may hold other launches on either side. Guarded by its server's lock.
struct Readings {
  std::shared_ptr<const backend::Timestamp> first;
  std::shared_ptr<const backend::Timestamp> last;
};
using Clocks = std::map<const backend::Stream*, Readings>;

/// A launch that has been checked against its kernel, and lacks only a stream.
struct PreparedLaunch {
  /// What most launches have none of.
  struct Extras {
    std::shared_ptr<std::byte> violations;  ///< A `jit::BoundsViolation` for each parameter.
    std::shared_ptr<std::byte> grid;        ///< Where an earlier read puts the grid of `shape`.
    Shape shape;
    std::vector<std::shared_ptr<Clocks>> profiles;
  };

  Extras& make_extras() {
    if (!extras) extras = std::make_unique<Extras>();
    return *extras;
  }

  /// As `Command::launch`.
  [[nodiscard]] backend::Launch plain() const;
  /// Once it has run: throws if a checked argument was accessed out of bounds.
  void check_bounds() const;

  std::shared_ptr<const jit::Loaded> kernel;
  backend::Geometry geometry;
  boost::container::small_vector<std::byte, 64> arguments;
  std::unique_ptr<Extras> extras;
};

/// Loads kernels on one device, and launches them there. Thread-safe.
class Launcher {
 public:
  /// `index` is the device's in its runtime.
  Launcher(backend::Context& context, std::size_t index)
      : context_(context), index_(index), loader_(context) {}

  /// Does nothing if it is loaded. A load waits for running kernels, and so does an unload.
  void load(jit::Program& program) { program.on(index_, loader_); }
  void unload_dropped() noexcept { loader_.unload_dropped(); }

  /// Fills in `launch`, or throws what does not fit. With `late_grid`, the grid is read from
  /// `extras->grid` at the issue. Returns whether it has checked arguments: `attach` must then
  /// follow.
  bool prepare(PreparedLaunch& launch, jit::Program& program, std::size_t entry, const Shape& shape,
               bool late_grid, std::span<const detail::Operand> operands);
  /// `records` is pinned memory of `bytes_to_attach`.
  static void attach(PreparedLaunch& launch, std::shared_ptr<std::byte> records);
  static std::uint64_t bytes_to_attach(const PreparedLaunch& launch) {
    return launch.kernel->function->parameters.size() * sizeof(jit::BoundsViolation);
  }

  /// Under the server's lock.
  void issue(PreparedLaunch& launch, backend::Stream& stream) const;

 private:
  backend::Context& context_;
  const std::size_t index_;
  jit::Loader loader_;
};

}  // namespace peerlane::device
