#pragma once

#include <variant>
#include <vector>

#include "device/copier.hpp"
#include "device/launcher.hpp"

namespace peerlane::device {

/// Launches, copies and fills of one context, which one thread prepares and a server then issues
/// again and again. They run in a row, but for small copies, which share kernels. On a GPU all of
/// it is one graph.
class Sequence {
 public:
  /// Counts the steps from 1. What comes after nothing has 0.
  using Place = std::size_t;

  Sequence(backend::Context& context, const Copier& copier)
      : context_(context), kernels_(copier.kernels()) {}

  // Whether it can hold these.
  static bool takes(const PreparedLaunch& launch) noexcept;
  static bool takes_copy(const Copier& copier, const Selection& to, const Selection& from,
                         backend::Ends ends);
  static bool takes_fill(const Copier& copier, const Selection& to) noexcept;

  Place add(PreparedLaunch launch);
  /// It comes after the step at `after`, and those before that.
  Place add_copy(const Selection& to, const Selection& from, const Plan& plan, Place after);
  Place add_fill(const Selection& to, std::uint64_t pattern);
  /// After the last of those.
  void seal();

  /// From one thread at a time.
  void issue(backend::Stream& stream) const;

 private:
  /// In no order.
  using Wave = std::vector<kernels::Copy>;
  struct Gather {
    Selection to;
    Selection from;
  };
  struct Fill {
    Selection to;
    std::uint64_t pattern = 0;
  };
  using Step = std::variant<PreparedLaunch, Wave, Gather, Fill>;

  Place append(Step step);
  void issue_on_gpu(backend::Stream& stream, const Step& step) const;
  static void issue_on_host(backend::Stream& stream, const Step& step);

  backend::Context& context_;
  const kernels::CopyKernels* const kernels_;
  std::vector<Step> steps_;
  Place last_wave_ = 0;
  std::unique_ptr<backend::LaunchGraph> graph_;
};

}  // namespace peerlane::device
