#pragma once

#include <peerlane/status.hpp>

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "backend/trace.hpp"
#include "base/spin.hpp"
#include "base/worker.hpp"
#include "scheduler/admission.hpp"
#include "scheduler/device_state.hpp"
#include "scheduler/graph.hpp"
#include "scheduler/group.hpp"

namespace peerlane::scheduler {

/// What comes with an operation.
struct Preparation {
  Draft<Operation> gate;     ///< It starts after this, if set.
  Failure failure;           ///< It fails with this, if set.
  Tenant* tenant = nullptr;  ///< It counts against this, if set.
};

/// The runtime's one lock, and the graph under it. Thread-safe.
///
/// An operation takes its place in call order and its edges in the graph in one step, on the
/// caller's thread. So concurrent calls take one order, and a server has nothing to do but talk to
/// its driver.
class Scheduler final : public device::Reporter, private Graph::Listener {
 public:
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

    [[nodiscard]] Graph& graph() const noexcept { return scheduler_.graph_; }
    [[nodiscard]] Admission& admission() const noexcept { return scheduler_.admission_; }
    [[nodiscard]] const std::vector<Journal*>& journals() const noexcept {
      return scheduler_.journals_;
    }
    [[nodiscard]] std::uint64_t pending() const noexcept { return scheduler_.pending_; }

    /// Why the newest operation cannot run, or else `prepared`.
    [[nodiscard]] Failure refusal(const Operation& operation, const Failure& prepared) const;
    /// From now on `refusal` asks that too, under the lock.
    void refuse_also_by(std::function<Failure(const Operation&)> check) const {
      scheduler_.further_refusal_ = std::move(check);
    }
    [[nodiscard]] Failure unusable(const DeviceState& device) const {
      return admission().is_closed() ? admission().closure() : device.lost;
    }
    /// Gives it its place in call order, behind the preparation's gate; with a `refusal`, it fails
    /// there.
    void enter(Operation& operation, const Failure& refusal, Preparation& preparation);

    /// A group counts against its tenant from `open` on, and can settle after `close`.
    void open(Group& group, Tenant* tenant) { admission().entered(group, tenant); }
    /// `member` is newer than the others, and the group has room for it.
    static void join(Group& group, Operation& member);
    void close(Group& group) { scheduler_.count_settled(group); }

    // These happen once the lock is released.
    void defer(std::function<void()> task) { extras().tasks.push_back(std::move(task)); }
    void warn(std::string text);
    void release(Operation& operation) { released_.push_back(&operation); }
    /// Drops one use of it now. Its owner, if that was the last, goes once the lock is released.
    void release(DeviceState& device, Region& region);

   private:
    friend class Scheduler;

    /// What most sections have none of.
    struct Extras {
      std::vector<std::function<void()>> tasks;
      std::vector<Operation*> woken;  ///< Each with a reference.
      std::vector<std::shared_ptr<const void>> garbage;
      std::vector<std::shared_ptr<const void>> owners;
    };

    Extras& extras() { return extras_ ? *extras_ : extras_.emplace(); }
    void finish_extras() noexcept;
    /// The time, read once.
    Time now() { return now_ != Time{} ? now_ : now_ = Clock::now(); }

    Scheduler& scheduler_;
    Journal::Released released_;
    std::optional<Extras> extras_;
    Time now_;
  };

  /// Whoever pairs operations. It hears of halves and of external ones, under the lock.
  class Pairer {
   public:
    /// Of a pair, only the lead. For an external operation, this is all that starts it.
    virtual void on_start(Section& section, Operation& operation) = 0;
    /// It has failed while held, or is external and has failed at all.
    virtual void on_failed(Section& section, Operation& operation, const Failure& cause) = 0;
    virtual void on_succeeded(Operation& operation) = 0;
    /// One that `is_parked_on` has settled.
    virtual void on_release(Operation& operation) = 0;

   protected:
    ~Pairer() = default;
  };

  Scheduler(const Limits& limits, OperationStore& store, Worker& callback_thread)
      : limits_(limits), store_(store), callback_thread_(callback_thread) {}
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler();

  // Before the first call. Each outlives the last.
  void add(DeviceState& device);
  void pair_by(Pairer& pairer) noexcept { pairer_ = &pairer; }
  void on_device_lost(std::function<void(const Failure&)> tell) {
    on_lost_.push_back(std::move(tell));
  }

  /// On the caller's thread, under no lock. A `stream`, if there is one, becomes the gate.
  Preparation prepare(DeviceState& device, Stream stream, Tenant* tenant);
  /// Returns a reference for the caller's future.
  Operation* submit(Draft<Operation> draft, Preparation preparation);
  /// The same for two steps of one call. The caller learns of the first one's failure from the
  /// second.
  Operation* submit_steps(Draft<Operation> first, Draft<Operation> second, Preparation preparation);
  /// What a section for this operation will touch, and a server or a caller touched last.
  void prefetch_for(const Operation& operation) const noexcept;

  // For an operation that has been submitted, and takes its bytes from outside.
  /// Before it takes so many more. While it is held they count against the limits on writes, and
  /// this waits for room. Returns why it cannot go on.
  Failure admit_input(Operation& operation, std::uint64_t bytes);
  /// It has all of them, or fails with `failure`.
  void end_input(Operation& operation, const Failure& failure);

  /// Waits until the operation has a fence, and returns it; or until it settles, and returns null.
  /// Returns nothing if `deadline` comes first. A failure that is known by then it throws, or else
  /// takes for no news.
  enum class OnFailure { raise, wait };
  std::optional<backend::FencePtr> fence_of(Operation& operation, Time deadline,
                                            OnFailure on_failure = OnFailure::raise);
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
  /// With the counts of operations and of pool memory.
  Stats stats();
  /// Once its admission is closed: waits until everything has settled.
  void wait_for_all();

  void fenced(Commands commands, const backend::FencePtr& fence) override;
  void finished(Commands commands, const Failure& failure) override;
  void refused(device::Command& command, const Failure& failure) override;
  void lost(const backend::Context& context, const Failure& fault) override;
  void hand_over(Commands commands, const backend::FencePtr& fence) override;
  void catch_up() override {
    if (has_reports_.load(std::memory_order_acquire)) const Section section(*this);
  }
  void recall_servers() noexcept override {
    for (DeviceState* device : devices_) device->server.recall();
  }

 private:
  Journal& journal_of(Operation& operation) {
    return operation.is_message ? messages_ : operation.device.journal;
  }
  void take_reports();
  /// Waits until `pick`, called under the lock, finds no unsettled operation to wait for.
  template <class Pick>
  void wait_for_each(Pick pick);
  void wake(Operation& operation);
  void count_settled(Group& group);

  void on_start(Operation& operation) override;
  void on_fenced(Operation& operation) override;
  void on_aborted(Operation& operation, const Failure& cause) override;
  void on_withdrawn(Operation& operation, const Failure& cause) override;
  void on_settled(Operation& operation) override;
  void on_retired(Operation& operation) override;

  const Limits limits_;
  const backend::Trace trace_;
  OperationStore& store_;
  Worker& callback_thread_;
  Pairer* pairer_ = nullptr;
  std::vector<DeviceState*> devices_;
  std::vector<Journal*> journals_{&messages_};
  std::vector<std::function<void(const Failure&)>> on_lost_;
  std::function<Failure(const Operation&)> further_refusal_;  ///< Guarded by the lock.

  alignas(cache_line) SpinMutex mutex_;
  alignas(cache_line) Section* section_ = nullptr;  ///< The one that holds the lock.
  std::uint64_t sequence_ = 0;
  std::uint64_t pending_ = 0;
  std::uint64_t succeeded_ = 0;
  std::uint64_t failed_ = 0;
  Graph graph_{*this};
  Admission admission_{limits_, graph_};
  Journal messages_;
  /// Sections that are past the lock, with memory still to free.
  std::atomic<unsigned> cleaning_{0};

  /// What servers have handed over: each entry is for the commands up to its `end`.
  struct Reports {
    struct Entry {
      std::size_t end;
      backend::FencePtr fence;
    };
    std::vector<device::Command*> commands;
    std::vector<Entry> entries;
  };
  Reports taken_;
  alignas(cache_line) std::atomic<bool> has_reports_{false};
  SpinMutex reports_mutex_;
  Reports reports_;
};

/// Runs a step of a call: misuse is thrown, and any other failure goes to the future.
template <class Step>
void attempt_step(Preparation& preparation, Step step) {
  Failure failure = attempt(step);
  if (!failure) return;
  const Errc code = failure->code();
  if (code == Errc::invalid_argument || code == Errc::compile_failed || code == Errc::not_found)
    raise(failure);
  preparation.failure = std::move(failure);
}

/// Gives up a draft that is about to enter, with a reference for the graph and one for its future.
template <class Kind>
Kind& publish(Draft<Kind>& draft) noexcept {
  draft->share();
  return *draft.release();
}

}  // namespace peerlane::scheduler
