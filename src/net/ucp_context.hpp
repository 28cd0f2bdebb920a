#pragma once

#include <atomic>
#include <memory>

#include "base/worker.hpp"
#include "net/fabric.hpp"
#include "net/ucp.hpp"

namespace peerlane::net {

/// A context of UCX whose settings touch no other in the process, and the memory that is registered
/// with it. Its regions keep it alive. Thread-safe.
class UcpContext : public std::enable_shared_from_this<UcpContext> {
 public:
  /// `registrar` undoes the registrations. Throws `unavailable`.
  UcpContext(const Fabric::Setup& setup, std::shared_ptr<Worker> registrar);

  [[nodiscard]] ucp_context_h handle() const noexcept { return context_.get(); }
  [[nodiscard]] const Fabric::Found& found() const noexcept { return found_; }

  /// UCX 1.13 aborts if an RDMA endpoint is closed before it is set up. Its worker's end is safe.
  [[nodiscard]] bool may_close_early() const noexcept {
    return found_.transports.find("rc_") == std::string::npos;
  }

  /// Throws `unavailable`, also for GPU memory that no adapter has taken.
  RdmaRegionPtr register_memory(Extent extent, bool on_gpu);

 private:
  void list_transports();

  const std::shared_ptr<Worker> registrar_;
  const std::shared_ptr<ucp_context> context_;
  Fabric::Found found_;
  std::uint64_t adapters_ = 0;  ///< A bit for the memory domain of each.
  std::atomic_flag has_registered_;
};

}  // namespace peerlane::net
