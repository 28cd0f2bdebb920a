// Tagged messages through UCX, without its headers in sight.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "net/network.hpp"

namespace peerlane::net {

/// UCX on a thread of its own, which loads it and runs every callback. All is thread-safe, and no
/// call waits for UCX. It must outlive its ports.
class Fabric {
 public:
  /// Host or GPU memory, which is kept for as long as UCX may touch it.
  struct Bytes {
    std::shared_ptr<std::byte> memory;
    std::size_t size = 0;
  };
  struct Opened {
    std::string address;
    bool takes_gpu_memory = false;
  };

  /// One end of a link. Its end gives up what is under way, without a callback.
  class Port {
   public:
    Port() = default;
    Port(const Port&) = delete;
    Port& operator=(const Port&) = delete;
    virtual ~Port() = default;

    /// Once it has opened. If this fails, so do the sends.
    virtual void connect(std::string address) = 0;
    /// It ends only once it has met its receive, so the other end buffers no more than is under
    /// way.
    virtual void send(std::uint64_t tag, Bytes bytes, Done done) = 0;
    /// Fails unless the message has just that size.
    virtual void receive(std::uint64_t tag, Bytes bytes, Done done) = 0;
  };

  // Neither loads UCX.
  static bool is_built() noexcept;
  /// One with an active port, which this process may open.
  static bool has_rdma_device();

  /// `prepare` runs first on its thread.
  static std::unique_ptr<Fabric> start(std::function<void()> prepare);

  Fabric() = default;
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  virtual ~Fabric() = default;

  /// Fills in `opened` before `done`.
  virtual std::unique_ptr<Port> open(std::shared_ptr<Opened> opened, Done done) = 0;
};

}  // namespace peerlane::net
