#pragma once

#include <peerlane/limits.hpp>

#include <map>
#include <memory>
#include <span>

#include "device/planner.hpp"
#include "device/view_tables.hpp"
#include "kernels/copy_kernels.hpp"

namespace peerlane::device {

class Steps;

/// A context, and what its devices need of it.
struct Site {
  std::shared_ptr<backend::Context> context;
  /// Null on `host`, and where there are none.
  std::shared_ptr<const kernels::CopyKernels> kernels;
  std::shared_ptr<Steps> steps{};  ///< Null on `host`.
  /// Of their pools of device memory.
  std::shared_ptr<memory::Registry> registry = std::make_shared<memory::Registry>();
};

/// Appends a `kernels::Copy` for each run.
template <class Copies>
void list_copies(const Selection& to, const Selection& from, Copies& copies) {
  for_each_box(to, from, [&](const Box& box) {
    box.for_each_row([&](Address target, Address source, std::uint64_t bytes) {
      copies.push_back({target, source, bytes});
    });
  });
}

/// Puts one device's copies into its streams, as the planner says. The constant calls are
/// thread-safe, and the others are guarded by the lock of the device's server.
class Copier {
 public:
  Copier(const Site& site, const Limits& limits);

  /// Null, or why it has no kernels: a literal.
  [[nodiscard]] const char* without_kernels() const noexcept { return without_kernels_; }
  [[nodiscard]] const kernels::CopyKernels* kernels() const noexcept { return kernels_.get(); }
  /// If so, each kernel waits for the one before, so none may be put behind a wait for other work.
  [[nodiscard]] bool is_throttled() const noexcept { return kernels_ && kernels_->is_throttled(); }
  [[nodiscard]] Plan plan(const Selection& to, const Selection& from, backend::Ends ends) const {
    return plan(to, from, link_of(ends));
  }
  [[nodiscard]] Plan plan(const Selection& to, const Selection& from, Link link) const {
    return plan_copy(to, from, link, without_kernels_ == nullptr);
  }
  [[nodiscard]] Link link_of(backend::Ends ends) const noexcept;
  /// Null, or why the plan is too long to carry out.
  [[nodiscard]] Failure check(const Plan& plan) const;

  void copy(backend::Stream& stream, const Selection& to, const Selection& from, backend::Ends ends,
            const Plan& plan);
  /// False, with nothing done, unless the copy is small and within one GPU.
  bool copy_and_signal(backend::Stream& stream, kernels::Copy copy, backend::Ends ends,
                       kernels::Signal signal);
  // These two need kernels.
  void copy_each(backend::Stream& stream, std::span<const kernels::Copy> copies);
  void fill(backend::Stream& stream, const Selection& to, std::uint64_t pattern);

  /// Thread-safe: saves the server some time, if a kernel goes on to move the view.
  void prepare(const Selection& view) {
    if (kernels_) tables_.prepare(view);
  }

  ViewTables& tables() noexcept { return tables_; }
  /// Once the server has stopped.
  void close() noexcept;

 private:
  void gather(backend::Stream& stream, const Selection& to, const Selection& from);
  bool pack(backend::Stream& stream, const Selection& to, const Selection& from,
            backend::Ends ends);
  template <class Launch>
  void serialized(backend::Stream& stream, Launch launch);

  const bool on_host_;
  const std::shared_ptr<const kernels::CopyKernels> kernels_;
  const char* const without_kernels_;
  const std::uint64_t max_calls_;
  ViewTables tables_;
  std::map<const backend::Stream*, std::shared_ptr<void>> chunks_;
  backend::FencePtr last_kernel_;  ///< If rationed.
};

}  // namespace peerlane::device
