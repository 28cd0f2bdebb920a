#pragma once

#include <atomic>
#include <deque>
#include <vector>

#include "base/spin.hpp"
#include "device/command.hpp"
#include "memory/block.hpp"

namespace peerlane::device {

/// Slots of pinned memory that the caller's streams write, so that the host learns how far those
/// have come with no call of the driver's. Thread-safe.
class StreamWords {
 public:
  using Slot = std::uint32_t;

  static constexpr Slot slots = 4096;

  explicit StreamWords(backend::Context& context);
  StreamWords(const StreamWords&) = delete;
  StreamWords& operator=(const StreamWords&) = delete;
  /// It leaves the memory to a stream that may still write there.
  ~StreamWords();

  /// One whose words are all 0. Throws `resource_limit`.
  Slot take();
  [[nodiscard]] kernels::StepWords& operator[](Slot slot) const noexcept {
    return *static_cast<kernels::StepWords*>(
        pointer_to(memory_->extent().begin + slot * cache_line));
  }
  /// Takes the slot back once its `ended` is `gone`. `poll` then calls `done`, unless that is
  /// empty.
  void watch(Slot slot, Done done);

  /// Whether it has a `done` to call.
  [[nodiscard]] bool is_busy() const noexcept { return awaited_ > 0; }
  /// For one thread. With a `fault`, no stream will get any further. False if it has called none.
  bool poll(const Failure& fault);

 private:
  struct Watch {
    Slot slot;
    Done done;
  };

  void reap(std::vector<Watch>& watches, bool all);

  std::unique_ptr<memory::Block> memory_;
  std::atomic<std::size_t> awaited_{0};
  SpinMutex mutex_;
  std::deque<Slot> free_;
  std::vector<Watch> watched_;
  std::vector<Watch> leaving_;  ///< Without a `done`.
  std::vector<Done> due_;
};

}  // namespace peerlane::device
