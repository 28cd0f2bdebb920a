#pragma once

#include <mutex>
#include <vector>

#include "backend/backend.hpp"
#include "backend/cuda/owned.hpp"
#include "base/spin.hpp"

namespace peerlane::backend::cuda {

/// The spare events of one context: an event can be recorded only on that context's streams.
/// Thread-safe.
class EventPool {
 public:
  /// A new event of `context`, which is current.
  static OwnedEvent create(CUcontext context);

  OwnedEvent take(CUcontext context);
  void give_back(OwnedEvent event);

 private:
  SpinMutex mutex_;
  std::vector<OwnedEvent> spare_;
};

/// A recorded event. Its last holder has issued its wait, and a wait binds to the record of that
/// moment, so the event may then be recorded again.
class EventFence final : public Fence {
 public:
  /// `home` takes the event back; null destroys it.
  EventFence(std::uint64_t timeline, std::uint64_t ordinal, OwnedEvent event, EventPool* home)
      : Fence(timeline, ordinal), event_(std::move(event)), home_(home) {}
  /// A fence that has passed already, perhaps by a fault.
  EventFence(std::uint64_t timeline, std::uint64_t ordinal, Failure fault)
      : Fence(timeline, ordinal), fault_(std::move(fault)) {}
  ~EventFence() override;

  [[nodiscard]] bool is_of(const Context& context) const noexcept override;

  /// Makes `stream`, of the current context, wait for this. If the driver refuses, the calling
  /// thread waits instead.
  void hold_back(CUstream stream) const noexcept;
  /// Makes the calling thread wait for this.
  void block() const noexcept;

 private:
  bool query(Failure& fault) override;

  OwnedEvent event_;
  EventPool* home_ = nullptr;
  Failure fault_;
};

/// `result` as a `device_lost` failure, for when nothing can tell whether work has ended.
Failure lost(CUresult result, const char* call);

}  // namespace peerlane::backend::cuda
