#pragma once

#include <atomic>
#include <boost/container/small_vector.hpp>
#include <boost/container/static_vector.hpp>
#include <functional>
#include <span>
#include <string>

#include "backend/backend.hpp"
#include "base/prefetch.hpp"
#include "kernels/copy_kernels.hpp"

namespace peerlane::device {

using Done = std::function<void(const Failure&)>;
using Fences = boost::container::small_vector<backend::FencePtr, 2>;
using Copies = boost::container::static_vector<kernels::Copy, kernels::CopyKernels::max_copies>;

/// A sort of work, and the index of its home lane. Copies to device `n` are `Work::copy + n`.
struct Work {
  enum : std::uint32_t { compute, upload, download, copy, mixed = ~std::uint32_t{0} };
};

/// What a device server runs: some work, and the fences to wait for first. Once it is submitted,
/// only the server touches it, but for the atomics.
class Command {
 public:
  /// For people: `send 7 on device 0 (cuda:0)`.
  [[nodiscard]] virtual std::string full_name() const = 0;
  /// Whether somebody may be waiting for just this one, so that it should have its own fence.
  [[nodiscard]] virtual bool is_awaited() const noexcept = 0;
  /// Asked only on a lane with `max_batches`.
  [[nodiscard]] virtual std::uint64_t bytes_moved() const noexcept { return 0; }
  /// Whether nobody wants its work any more, nor relies on its waits.
  [[nodiscard]] virtual bool is_abandoned() const noexcept { return false; }

  /// Puts the work into `stream`.
  virtual void issue(backend::Stream& /*stream*/) {}
  /// In place of `issue`, for one that is alone: if it can do its work in a way that gives `signal`
  /// at the end, it does, and returns true.
  virtual bool issue_with(backend::Stream& /*stream*/, kernels::Signal /*signal*/) { return false; }
  /// In place of `issue`, if it has `shared_runs`: appends them.
  virtual void list_copies(Copies& /*copies*/) const {}
  /// The same for just one.
  [[nodiscard]] virtual kernels::Copy only_copy() const { return {}; }
  /// What `issue` would launch, if that is all that it does; else no function.
  [[nodiscard]] virtual backend::Launch launch() const { return {}; }
  /// If `inspected`, once the device is done with it: throws if it has failed.
  virtual void inspect() {}

  /// Fetches it, and the object that it is an early part of, from the core that made them.
  void prefetch_whole() const noexcept {
    prefetch(this, reinterpret_cast<const char*>(this) + 13 * cache_line);
  }

  std::uint32_t work;
  /// Submitted only once all before it have finished: it needs their results on the host, or is of
  /// so many driver calls that, behind a wait, they could fill the stream.
  bool waits_on_host = false;
  bool inspected = false;
  /// It may begin before the launch ahead of it ends, if no fence parts them.
  bool overlaps = false;
  std::uint8_t shared_runs = 0;  ///< As `Plan` has it.
  Fences waits;
  std::atomic<bool> is_failed{false};     ///< It makes its waits, and skips its work.
  std::atomic<bool> fence_wanted{false};  ///< Right behind it, not at the end of its batch.

 protected:
  explicit Command(std::uint32_t sort) : work(sort) {}
  ~Command() = default;
};

/// Where in a server's streams a command goes.
struct Placement {
  std::size_t lane = 0;
  /// How far ahead on its lane the nearest command lies that it depends on, or 255.
  std::uint8_t gap = 255;
  /// It follows nothing, so nothing can make it fail before it is issued.
  bool is_independent = false;
};

/// Hears what became of a lane's commands. Called by one thread at a time.
class LaneListener {
 public:
  using Commands = std::span<Command* const>;

  virtual void fenced(Commands /*commands*/, const backend::FencePtr& /*fence*/) {}
  /// The server's last word on them; with a `failure`, they did not do their work.
  virtual void finished(Commands commands, const Failure& failure) = 0;
  /// The device refused it, or its inspection did. It is still fenced and finished like any other.
  virtual void refused(Command& command, const Failure& failure) = 0;
  /// `fenced`, or without a fence `finished`, in a flood. A listener with a lock may leave that to
  /// the caller that next takes it, whose cache holds the commands. Reports keep their order.
  virtual void hand_over(Commands commands, const backend::FencePtr& fence) {
    fence ? fenced(commands, fence) : finished(commands, {});
  }

 protected:
  ~LaneListener() = default;
};

/// Hears of the lanes that it places commands on, and of the device itself.
class Reporter : public LaneListener {
 public:
  virtual void lost(const backend::Context& context, const Failure& fault) = 0;
  /// Makes sure that all that was handed over has been taken.
  virtual void catch_up() = 0;
  /// Any thread. It is about to block, so it will stand in for no server.
  virtual void recall_servers() noexcept = 0;

 protected:
  ~Reporter() = default;
};

}  // namespace peerlane::device
