// What stands behind the public handles. They check what needs no device: that handles are not
// empty and belong together, and that sizes agree. The rest is the service's to check.
#pragma once

#include <peerlane/detail/argument.hpp>
#include <peerlane/device_info.hpp>
#include <peerlane/kernel.hpp>
#include <peerlane/launch.hpp>
#include <peerlane/memory.hpp>
#include <peerlane/one_sided.hpp>
#include <peerlane/peers.hpp>
#include <peerlane/status.hpp>
#include <peerlane/stream.hpp>
#include <peerlane/tensor_map.hpp>
#include <peerlane/transfer.hpp>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "base/call_stack.hpp"
#include "base/clock.hpp"
#include "base/failure.hpp"
#include "base/thread.hpp"
#include "views/remote_view.hpp"
#include "views/view.hpp"

namespace peerlane::scheduler {
class Tenant;
}

namespace peerlane::detail {

/// The client of a node that a call is made for; null in all other calls.
using scheduler::Tenant;

/// A contiguous buffer that is held by name.
struct Kept {
  std::shared_ptr<Memory> memory;
  Extent extent;
};

/// The kernels of one module, alive while a `Kernel` refers to any.
class Program {
 public:
  explicit Program(std::shared_ptr<Service> owner) : service(std::move(owner)) {}
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  virtual ~Program() = default;

  const std::shared_ptr<Service> service;
};

/// One profile, alive while a `Profile` refers to it.
class Stopwatch {
 public:
  explicit Stopwatch(std::shared_ptr<Service> owner) : service(std::move(owner)) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  virtual ~Stopwatch() = default;

  const std::shared_ptr<Service> service;
};

struct Call;

struct Written {
  View to;
  std::span<const std::byte> bytes;
};

struct LaunchRequest {
  Program& program;
  std::size_t entry;
  const Shape& shape;
  std::span<const Operand> operands;
  const View* grid;  ///< Null, or 12 bytes that take the place of `shape.grid`.
};

/// A runtime's implementation. Thread-safe. Each `Completion` that it returns carries one reference
/// for the caller.
class Service {
 public:
  Service() { CallStack::read_setting(); }
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;
  virtual ~Service() = default;

  [[nodiscard]] virtual std::size_t device_count() const = 0;
  [[nodiscard]] virtual DeviceInfo info(std::size_t device) const = 0;
  [[nodiscard]] virtual RouteInfo route(std::size_t from, std::size_t to) const = 0;

  virtual std::shared_ptr<Memory> allocate(std::size_t device, std::uint64_t bytes,
                                           const AllocateOptions& options) = 0;
  [[nodiscard]] virtual Alignment alignment() const = 0;
  [[nodiscard]] virtual std::uint64_t piece_limit() const = 0;
  virtual MemoryUsage memory_usage(std::size_t device) = 0;
  virtual void trim(std::size_t device) = 0;
  /// `may_lend` says that `owner` may be kept for as long as a peer has the memory mapped.
  virtual std::shared_ptr<Memory> wrap(std::size_t device, Extent extent,
                                       std::shared_ptr<const void> owner, bool may_lend) = 0;
  virtual void clear_failure(View view) = 0;
  virtual void keep(std::string_view name, Kept buffer, Tenant* tenant) = 0;
  virtual Kept open(std::string_view name) = 0;
  virtual void drop(std::string_view name) = 0;
  // `entries` is not empty, and takes the place of `.entry`.
  virtual std::shared_ptr<Program> compile(std::size_t device, const KernelSource& source,
                                           const std::vector<std::string>& entries) = 0;
  virtual std::shared_ptr<Program> load(std::size_t device, const KernelImage& image,
                                        const std::vector<std::string>& entries) = 0;
  /// One of the two handles is null.
  virtual std::shared_ptr<Program> adopt(std::size_t device, CUfunc_st* function, CUkern_st* kernel,
                                         std::shared_ptr<const void> owner) = 0;

  virtual Completion* write(std::size_t device, std::span<const Written> parts, Stream stream) = 0;
  virtual Completion* read(std::size_t device, std::span<const View> parts, Stream stream) = 0;
  virtual Completion* read_into(View from, std::byte* to, Stream stream) = 0;
  virtual Completion* fill(View to, std::span<const std::byte> pattern, Stream stream,
                           Tenant* tenant) = 0;
  virtual Completion* launch(std::size_t device, const LaunchRequest& request, Tenant* tenant) = 0;
  virtual TensorMap::Encoded tensor_map(View buffer, const TensorMapSpec& spec) = 0;
  virtual std::shared_ptr<Stopwatch> start_profile(std::size_t device, Tenant* tenant) = 0;
  virtual Completion* end_profile(Stopwatch& stopwatch) = 0;
  virtual Completion* transfer(Side side, std::uint64_t id, View view,
                               const TransferOptions& options, Tenant* tenant) = 0;
  virtual Completion* copy(View from, View to, const TransferOptions& options, Tenant* tenant) = 0;

  /// Checks and plans the calls.
  virtual std::shared_ptr<Planned> plan(std::vector<Call> calls) = 0;

  virtual Completion* message(Side side, std::uint64_t id, std::span<const std::byte> bytes,
                              const MessageOptions& options, Tenant* tenant) = 0;
  /// Returns a message that was received and never used to the front of its queue.
  virtual void put_back(std::uint64_t id, const Message& message, Tenant* tenant) = 0;
  [[nodiscard]] virtual std::string address() const = 0;
  virtual std::vector<PeerInfo> peers() = 0;
  virtual void add_peer(std::string_view name, std::string_view address) = 0;
  virtual void remove_peer(std::string_view name) = 0;
  /// Returns its number, for `unsubscribe`.
  virtual std::uint64_t on_peer(std::function<void(const PeerInfo&)> callback) = 0;
  virtual void unsubscribe(std::uint64_t subscription) = 0;

  /// Returns the exposure's id.
  virtual std::uint64_t expose(std::string_view name, View view, const ExposeOptions& options,
                               Tenant* tenant) = 0;
  virtual Completion* withdraw(std::uint64_t exposure, Tenant* tenant) = 0;
  virtual Completion* look_up(std::string_view peer, std::string_view name, Timeout timeout,
                              Tenant* tenant) = 0;
  /// A `put` is the `send` side. `theirs` is the manifest of `remote`, or null.
  virtual Completion* access(Side side, View own, RemoteView remote, const Manifest* theirs,
                             const AccessOptions& options, Tenant* tenant) = 0;

  /// False if `deadline` came before `stream` could be ordered.
  virtual bool wait_on(Completion& operation, Stream stream, Time deadline) = 0;
  /// If the operation fails, `before_release` is called first, unless it is empty: on any thread,
  /// and under any lock. `deadline` is as above, for the few that block.
  virtual bool enqueue_wait(Completion& operation, Stream stream, Time deadline,
                            const std::function<void(const Failure&)>& before_release) = 0;
  /// An operation that counts as reading `view` after what `stream` holds, and does nothing; or
  /// null, if there is none such.
  virtual Completion* observe(View /*view*/, Stream /*stream*/) { return nullptr; }
  /// For a half, an access, a `receive_message` or a run.
  virtual bool cancel(Completion& half) = 0;
  /// Destroys an operation whose last reference is gone.
  virtual void dispose(Completion* operation) noexcept = 0;

  virtual void sync(std::size_t device) = 0;
  virtual void forget(std::uint64_t id, std::string_view peer, Tenant* tenant) = 0;
  virtual std::vector<Pending> pending() = 0;
  virtual Stats stats() = 0;
  virtual std::string start_trace(std::string_view /*path*/) {
    raise(Errc::unavailable, "a client's work runs in its node; set PEERLANE_TRACE there");
  }
  virtual void stop_trace() {}
  virtual void close() = 0;

  /// If so, nothing above may be called, and nothing may be destroyed.
  [[nodiscard]] bool forked() const noexcept { return birthplace_.forked(); }

 private:
  Birthplace birthplace_;
};

}  // namespace peerlane::detail
