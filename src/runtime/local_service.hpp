#pragma once

#include <peerlane/runtime.hpp>

#include <functional>
#include <memory>

#include "backend/code.hpp"
#include "runtime/kept_buffers.hpp"
#include "runtime/service.hpp"
#include "runtime/streaming_read.hpp"
#include "scheduler/tenant.hpp"
#include "transfer/peer/client_handler.hpp"

namespace peerlane::runtime {

class RankCalls;

/// If it throws, the write that it feeds fails.
using ByteSource = std::function<void(std::span<std::byte>)>;

/// A runtime whose devices are this process's, with what it takes to serve others from it.
class Hosting : public detail::Service {
 public:
  /// In place of `RuntimeOptions::listen`, once: peers and `clients` share these addresses.
  /// Returns them, with their real ports.
  virtual std::vector<std::string> listen(const std::vector<std::string>& addresses,
                                          transfer::ClientHandler clients) = 0;
  virtual std::vector<transfer::WaitingMessages> waiting_messages() = 0;
  virtual std::vector<KeptInfo> kept_buffers() = 0;
  /// Callers that did not prove the secret, or disagreed on TLS.
  [[nodiscard]] virtual std::uint64_t refused_logins() const = 0;
  /// As `status_report`.
  virtual std::string status() = 0;
  /// Before any work. `tell` is called on the callback thread.
  virtual void on_device_lost(std::function<void(const Failure&)> tell) = 0;

  /// As `compile`, with all that a unit can say.
  virtual std::shared_ptr<detail::Program> compile_unit(std::size_t device, backend::Unit unit) = 0;
  /// As `allocate`, but its bytes are zeros when it returns. `owner` lives as long as they do.
  virtual std::shared_ptr<detail::Memory> allocate_zeroed(std::size_t device, std::uint64_t bytes,
                                                          const AllocateOptions& options,
                                                          std::shared_ptr<const void> owner) = 0;
  /// Waits for the work that no missing partner holds back, and for the owners that it frees.
  virtual void finish_started() = 0;
  /// As `write`, with bytes that `source` puts where it is told, in order. It returns once it has
  /// taken them all, or has failed. A large one holds few of them unless it must wait to start.
  virtual detail::Completion* write_from(std::size_t device, std::span<const detail::View> parts,
                                         const ByteSource& source, scheduler::Tenant* tenant) = 0;
  /// Unless the read fails first, `opened` is called under the scheduler's lock.
  virtual detail::Completion* read_streaming(std::size_t device,
                                             std::span<const detail::View> parts,
                                             std::function<void(StreamingRead&)> opened,
                                             scheduler::Tenant* tenant) = 0;

  /// Once no half waits in that `Tenant::space`: drops its failed turns, and unless asked its
  /// messages. Returns whether messages stay, for a later tenant or a later call.
  virtual bool end_space(std::uint64_t space, bool keep_messages) = 0;
  /// Fails a half with that cause, if and when `close` would; with `even_paired`, if `cancel`
  /// would.
  virtual void abandon(detail::Completion& half, const Failure& cause, bool even_paired) = 0;
  /// From now on, operations fail with `cause`, but for halves whose partner waits.
  virtual void drain(const Failure& cause) = 0;
  /// Once all its operations have settled: returns when the runtime has let go of it.
  virtual void dismiss(scheduler::Tenant& tenant) = 0;

  virtual RankCalls& ranks() = 0;
};

std::shared_ptr<Hosting> open_local(const RuntimeOptions& options);

}  // namespace peerlane::runtime
