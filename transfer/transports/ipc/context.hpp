#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "base/worker.hpp"
#include "memory/pool.hpp"
#include "transfer/probe.hpp"
#include "transfer/transports/ipc/loans.hpp"

namespace peerlane::transfer {

/// What the `ipc` transports of all of a runtime's peers share. Thread-safe.
class IpcContext {
 public:
  /// What a GPU needs to probe, and to be probed. It is made at the start, since later the
  /// application's work may be in the way.
  struct Probes {
    std::shared_ptr<backend::Segment> segment;  ///< It begins with the pattern.
    backend::Export opened;
    std::unique_ptr<Probe> prober;  ///< The mapper's. Null once it has been stuck.
  };

  IpcContext(std::span<const device::Site> sites, std::uint64_t max_stage_bytes,
             std::uint64_t max_captured_bytes, Worker& callback_thread);

  /// Before the first connection.
  void start();
  void stop();

  /// Exports, maps and probes, which are too slow for a peer's lock or for a server.
  Worker& mapper() { return *mapper_; }
  /// The same object, but its end comes on a thread that may call the driver.
  template <class T>
  std::shared_ptr<T> with_late_end(std::shared_ptr<T> object) {
    T* const plain = object.get();
    return {plain, [this, object = std::move(object)](T*) mutable {
              unmapper_->post([ended = std::move(object)] {});
            }};
  }
  /// The same for one whose end waits for running kernels, and holds up the application's launches
  /// meanwhile. That could deadlock at any moment but one of the application's choosing: `trim`.
  template <class T>
  std::shared_ptr<T> with_end_at_trim(std::shared_ptr<T> object) {
    T* const plain = object.get();
    return {plain, [this, object = std::move(object)](T*) mutable {
              const std::lock_guard lock(mutex_);
              due_at_trim_.push_back(std::move(object));
            }};
  }
  /// Under no lock.
  void trim();

  /// For a captured pair, which keeps it for long, and so takes none of the other stages' room.
  /// Null if there is no room. Under no lock.
  std::shared_ptr<std::byte> captured_stage(const backend::Context& gpu, std::uint64_t bytes,
                                            bool on_host);

  // Host memory that both ends map. Under no lock.
  /// Null if there is no room.
  std::shared_ptr<std::byte> stage_on_host(const backend::Context& gpu, std::uint64_t bytes);
  // What a GPU has pinned for these two ends only at `trim`. They throw while too much waits for
  // that.
  std::shared_ptr<const backend::Segment> make_host_relay(backend::Context& context,
                                                          std::uint64_t bytes);
  std::shared_ptr<const backend::Mapping> map_host_memory(backend::Context& context,
                                                          const backend::Export& memory);

  /// A board that is all zero, for a new connection. It calls no driver.
  std::shared_ptr<OwnBoard> take_board();
  /// Lets all GPUs reach it. Throws for a null one. Under no lock.
  void pin(const std::shared_ptr<const OwnBoard>& board, backend::Context& context);

  /// Null if that context has none.
  Probes* probes_of(const backend::Context& context);

  /// Each device's GPU, as the `devices` frame has them.
  const std::string gpus;
  const bool has_gpu;
  const bool can_push;
  Loans loans;
  /// Of all peers' segments, those that are mapped or on their way.
  std::atomic<std::uint64_t> mappings{0};
  /// Descriptors that were opened ahead of a peer's ask.
  std::atomic<std::uint64_t> open_files{0};

 private:
  template <class Make>
  auto pinned_until_trim(const backend::Context& context, Make make);

  struct Stages {
    std::shared_ptr<memory::Pool> on_host;
    std::shared_ptr<memory::Pool> captured;
    std::shared_ptr<memory::Pool> captured_on_host;
  };

  std::map<const backend::Context*, Stages> stages_;
  /// Of the pinned memory in `due_at_trim_`.
  std::atomic<std::uint64_t> unused_pinned_bytes_{0};
  std::map<const backend::Context*, Probes> probes_;
  std::mutex pinning_;  ///< Held across the driver's call, around the lock below.
  std::mutex mutex_;
  std::vector<std::shared_ptr<const void>> due_at_trim_;
  /// With their pins, whose end waits for running kernels. So later connections use them again.
  std::vector<std::pair<std::shared_ptr<OwnBoard>, std::shared_ptr<void>>> pinned_boards_;
  std::optional<Worker> unmapper_;
  std::optional<Worker> mapper_;
};

}  // namespace peerlane::transfer
