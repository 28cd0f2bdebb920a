// RDMA reads through UCX, without its headers in sight.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/extent.hpp"
#include "base/failure.hpp"

namespace peerlane::net {

/// Memory that the adapters know. It does not keep the memory. Any thread may drop it, under any
/// lock.
struct RdmaRegion {
  Extent extent;
  bool on_gpu = false;
  std::string key;  ///< With which the other end of a link reads it.
  void* handle = nullptr;
};

using RdmaRegionPtr = std::shared_ptr<const RdmaRegion>;

/// A context of UCX, and a thread that moves its data and runs every callback. All is thread-safe.
/// It must outlive its ports.
class Fabric {
 public:
  using Done = std::function<void(const Failure&)>;

  struct Setup {
    std::string transports;  ///< As UCX_TLS has them. Empty for those of RDMA.
    std::string adapters;    ///< As UCX_NET_DEVICES has them, which goes first. Empty for all.
    bool wants_gpu_memory = false;
  };
  struct Found {
    std::string version;
    std::string transports;  ///< Each with its adapter, for people.
    bool takes_gpu_memory = false;
  };

  /// From one region of the other end's into one of this end's.
  struct Read {
    struct Piece {
      Address to = 0;
      Address from = 0;
      std::uint64_t bytes = 0;
    };

    RdmaRegionPtr into;
    std::string key;
    std::vector<Piece> pieces;  ///< None is empty.
  };

  /// One end of a link. No call waits for UCX. It stops when a read fails, and at its own end; that
  /// takes no help from the other end, and a fraction of a second at most.
  class Port {
   public:
    Port() = default;
    Port(const Port&) = delete;
    Port& operator=(const Port&) = delete;
    virtual ~Port() = default;

    /// Once it has opened. If this fails, so do the reads.
    virtual void connect(std::string address) = 0;
    /// Always calls `done`, and only when nothing writes to the pieces any more. A read that the
    /// port's own end has stopped fails with `cancelled`.
    virtual void read(Read read, Done done) = 0;
    /// Holds `kept` until it has stopped, and so until the other end can read nothing through it.
    virtual void keep(std::shared_ptr<void> kept) = 0;
  };

  static bool is_built() noexcept;
  /// Throws `unavailable` if UCX cannot be loaded, or is too old.
  static void load();
  /// Throws `unavailable` if UCX has none of the transports, or cannot start.
  static std::unique_ptr<Fabric> start(const Setup& setup);

  Fabric() = default;
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  virtual ~Fabric() = default;

  [[nodiscard]] virtual const Found& found() const noexcept = 0;

  // These block, and throw `unavailable`.
  /// Not from a callback or from `post`.
  virtual RdmaRegionPtr register_host(Extent extent) = 0;
  /// The memory's context is current. UCX takes that context's lock, which can deadlock with a
  /// launch on another thread, so this is never for the background.
  virtual RdmaRegionPtr register_gpu(Extent extent) = 0;

  /// Runs a short task on its thread.
  virtual void post(std::function<void()> task) = 0;
  /// Runs one that registers host memory on another.
  virtual void post_registration(std::function<void()> task) = 0;

  /// `opened` gets what the other end must `connect` to.
  virtual std::unique_ptr<Port> open(std::function<void(const Failure&, std::string)> opened) = 0;

  /// Once it has no ports: runs what was posted, and joins its threads. It can still register.
  virtual void stop() = 0;
};

}  // namespace peerlane::net
