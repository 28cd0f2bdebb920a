#pragma once

#include <peerlane/buffer.hpp>
#include <peerlane/detail/fwd.hpp>
#include <peerlane/future.hpp>
#include <peerlane/one_sided.hpp>
#include <peerlane/stream.hpp>

#include <memory>
#include <utility>
#include <vector>

namespace peerlane {

/// Options of `Plan::run`.
struct RunOptions {
  /// For the calls that were recorded without one: they start after what it holds now.
  Stream stream{};
  /// For this run, each call that was recorded with the first view of a pair takes the second, such
  /// as `pool.blocks(block_bytes, new_indices)`. The two have one size and one device.
  std::vector<std::pair<Buffer, Buffer>> views{};
  /// The same for views of one exposure.
  std::vector<std::pair<Remote, Remote>> remotes{};
};

/// The future of a run. It settles once all of the run's operations have, and fails with the first
/// of their failures.
class Run : public Future<void> {
 public:
  /// As `Future::on_ready`, but the callback may take a `Run`.
  template <class Callback>
  void on_ready(Callback callback) const {
    ticket().on_ready(bound(std::move(callback), *this));
  }

  /// Cancels each of its transfers that can still be stopped. False if it has stopped none.
  bool cancel() const { return ticket().cancel(); }  // NOLINT(modernize-use-nodiscard)
};

/// Calls that `Runtime::record` has checked and planned. A cheap, thread-safe handle, which keeps
/// their memory and kernels alive.
class Plan {
 public:
  /// Of nothing; `run` throws `invalid_argument`.
  Plan() noexcept = default;

  /// Posts the calls again. If one of them throws, so does this: it then cancels the halves that it
  /// has posted, and posts no more.
  Run run(const RunOptions& options = {}) const;  // NOLINT(modernize-use-nodiscard): may be dropped

 private:
  friend struct detail::Handles;

  std::shared_ptr<detail::Planned> planned_;
};

}  // namespace peerlane
