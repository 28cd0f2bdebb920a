#pragma once

#include <peerlane/limits.hpp>
#include <peerlane/status.hpp>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/spin.hpp"
#include "base/worker.hpp"
#include "scheduler/device_state.hpp"
#include "scheduler/graph.hpp"
#include "scheduler/operation_store.hpp"
#include "scheduler/server.hpp"
#include "scheduler/tenant.hpp"
#include "transfer/coordinator.hpp"

namespace peerlane::transfer {
class Peers;
}

namespace peerlane::scheduler {

/// The runtime's one lock, and all that happens under it. Thread-safe.
///
/// An operation takes its place in call order, its turn with the coordinator and its edges in the
/// graph in one step, on the caller's thread. So concurrent calls take one order, and a server has
/// nothing to do but talk to its driver.
class Scheduler final : public Reporter, private Graph::Listener {
 public:
  /// What comes with an operation.
  struct Preparation {
    Draft<Operation> gate;  ///< It starts after this, if set.
    Failure failure;        ///< It fails with this, if set.
  };

  /// `devices` is filled before the first call.
  Scheduler(const Devices& devices, transfer::RouteTable routes, transfer::Peers& peers,
            const Limits& limits, OperationStore& store, Worker& callback_thread);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler();

  [[nodiscard]] const transfer::RouteTable& routes() const noexcept {
    return coordinator_.routes();
  }

  // Admission (admission.cpp). Each returns a reference for the caller's future.
  Operation* submit(Draft<Operation> draft, Preparation preparation);
  /// Two steps of one call. The caller learns of the first one's failure from the second.
  Operation* submit_steps(Draft<Operation> first, Draft<Operation> second, Preparation preparation);
  /// Throws if the half may not take a turn.
  Operation* submit_half(Draft<TransferOperation> draft, Preparation preparation);
  Operation* submit_pair(Draft<TransferOperation> send, Draft<TransferOperation> receive,
                         Preparation preparation);

  // For an operation that has been submitted, and takes its bytes from outside.
  /// Before it takes so many more. While it is held they count against the limits on writes, and
  /// this waits for room. Returns why it cannot go on.
  Failure admit_input(Operation& operation, std::uint64_t bytes);
  /// It has all of them, or fails with `failure`.
  void end_input(Operation& operation, const Failure& failure);

  /// remote.cpp. Throws as `submit_half` does.
  Operation* submit_remote(Draft<RemoteOperation> draft, Preparation preparation);

  bool cancel(TransferOperation& half);
  // As `Hosting` has them.
  void abandon(TransferOperation& half, const Failure& cause, bool even_paired);
  void drain(const Failure& cause);
  void on_device_lost(std::function<void(const Failure&)> tell) { on_lost_ = std::move(tell); }

  void forget(std::uint64_t id, std::uint64_t space);
  void end_space(std::uint64_t space);
  /// Waits until the operation has a fence, and returns it; or until it settles, and returns null.
  /// Throws a failure known by then. Returns nothing if `deadline` comes first.
  std::optional<backend::FencePtr> fence_of(Operation& operation, Time deadline);
  void sync(DeviceState& device);
  /// Waits for the earlier operations that no missing partner holds back, and for their memory.
  void finish_started();

  void add_wrapped(DeviceState& device, Region& region);
  /// The caller's last handle is gone.
  void drop(DeviceState& device, Region& region);
  void clear_failure(DeviceState& device, const Area& area);

  /// Throws if the runtime is closed or the device lost.
  void check_usable(const DeviceState& device);
  /// Whether no device has work.
  bool idle();
  std::vector<Pending> pending(std::size_t max);
  Stats stats();

  /// Fails unpaired halves and all later calls, and waits until everything has settled.
  void close();

  void fenced(Operations operations, const backend::FencePtr& fence) override;
  void finished(Operations operations, const Failure& failure) override;
  void refused(Operation& operation, const Failure& failure) override;
  void lost(const backend::Context& context, const Failure& fault) override;
  void hand_over(Operations operations, backend::FencePtr fence) override;
  void catch_up() override {
    if (has_reports_.load(std::memory_order_acquire)) const Section section(*this);
  }
  void recall_servers() noexcept override {
    for (const auto& device : devices_) device->server.recall();
  }

 private:
  /// Holds the lock. On release it lets the graph run, and then does, unlocked, whatever is slow or
  /// might call back.
  class Section {
   public:
    explicit Section(Scheduler& scheduler) : scheduler_(scheduler) { lock(); }
    Section(const Section&) = delete;
    Section& operator=(const Section&) = delete;
    ~Section() { unlock(); }

    void lock();
    void unlock() noexcept;

    /// What most sections have none of.
    struct Extras {
      std::vector<Operation*> woken;  ///< Each with a reference.
      std::vector<std::shared_ptr<const void>> garbage;
      std::vector<std::shared_ptr<const void>> owners;
      std::vector<std::string> warnings;
    };
    Extras& extras() { return extras_ ? *extras_ : extras_.emplace(); }

    /// The time, read once.
    Time now() { return now_ != Time{} ? now_ : now_ = Clock::now(); }

    Journal::Released released;

   private:
    void finish_extras() noexcept;

    Scheduler& scheduler_;
    std::optional<Extras> extras_;
    Time now_;
  };

  // admission.cpp
  struct QueueLimit {
    const char* name = nullptr;
    std::uint64_t value = 0;
    const Tenant* owner = nullptr;  ///< If it is one tenant's.
  };
  /// One that leaves no room for the operation, or one without a name.
  [[nodiscard]] QueueLimit limit_reached(const Operation& operation) const;
  [[nodiscard]] QueueLimit write_limit_reached(std::uint64_t bytes) const;
  template <class Exempt>
  Failure wait_for_room(Section& section, const Operation& operation, Time deadline,
                        Exempt exempt) {
    while (true) {
      if (draining_ && !closed_ && !exempt()) return draining_;
      const QueueLimit limit = limit_reached(operation);
      if (limit.name == nullptr || closed_ || exempt()) return {};
      if (Failure stuck = wait_for_drain(section, deadline, limit)) return stuck;
    }
  }
  Failure wait_for_drain(Section& section, Time deadline, const QueueLimit& limit);
  [[nodiscard]] Failure closure() const;
  [[nodiscard]] Failure unusable(const DeviceState& device) const {
    return closed_ ? closure() : device.lost;
  }
  [[nodiscard]] Failure refusal(const Operation& operation, const Failure& prepared) const;
  void enter(Operation& operation, const Failure& refusal, Draft<Operation> gate);
  Failure plan(TransferOperation& one, TransferOperation& other);
  /// For a half that has just entered, unless it has no need.
  void set_alarm(TransferOperation& half);
  void arm(TransferOperation& half);

  // stopping.cpp
  /// False if it is too late.
  bool stop(TransferOperation& half, const Failure& cause);
  /// For a half whose owner is closing: stops it unless it is paired. One with a peer then has a
  /// limited time.
  void wind_up(TransferOperation& half, const Failure& cause);
  void stop_all_unpaired();
  void watch_deadlines();
  void stop_watching();

  // remote.cpp
  RemoteOperation* admit_remote(Draft<RemoteOperation> draft, Preparation preparation);
  void end_remote(std::span<const std::shared_ptr<transfer::PeerTransfer>> ended);
  void on_aborted(Operation& operation, const Failure& cause) override;

  Journal& journal_of(Operation& operation) {
    return operation.is_message ? messages_ : operation.device.journal;
  }
  std::vector<Journal*> journals();
  void take_reports();
  /// Waits until `pick`, called under the lock, finds no unsettled operation to wait for.
  template <class Pick>
  void wait_for_each(Pick pick);
  void wake(Operation& operation);
  void prefetch_for(const Operation& operation) const noexcept;

  void on_start(Operation& operation) override;
  void on_fenced(Operation& operation) override;
  void on_withdrawn(Operation& operation, const Failure& cause) override;
  void on_settled(Operation& operation) override;
  void on_retired(Operation& operation) override;

  const Devices& devices_;
  transfer::Peers& peers_;
  const Limits limits_;
  const backend::Trace trace_;
  OperationStore& store_;
  Worker& callback_thread_;
  std::function<void(const Failure&)> on_lost_;

  alignas(cache_line) SpinMutex mutex_;
  alignas(cache_line) Section* section_ = nullptr;  ///< The one that holds the lock.
  std::uint64_t sequence_ = 0;
  std::uint64_t unretired_ = 0;
  std::uint64_t taken_bytes_ = 0;
  unsigned waiting_for_room_ = 0;
  bool closed_ = false;
  Failure draining_;
  Graph graph_{*this};
  Stats stats_;
  transfer::Coordinator coordinator_;
  Journal messages_;
  std::condition_variable_any room_;
  std::atomic<unsigned> cleaning_{
      0};  ///< Sections that are past the lock, with memory still to free.

  /// What servers have handed over: each entry is for the operations up to its `end`.
  struct Reports {
    struct Entry {
      std::size_t end;
      backend::FencePtr fence;
    };
    std::vector<Operation*> operations;
    std::vector<Entry> entries;
  };
  Reports taken_;
  alignas(cache_line) std::atomic<bool> has_reports_{false};
  SpinMutex reports_mutex_;
  Reports reports_;

  // Deadlines have a thread of their own: a server may be inside the driver, and a callback may be
  // waiting for the very timeout.
  alignas(cache_line) Time next_look_ = never;
  bool watching_ = true;
  Doorbell alarm_bell_;
  std::thread watchdog_;
};

}  // namespace peerlane::scheduler
