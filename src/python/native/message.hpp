#pragma once

#include <list>

#include "python/native/future.hpp"

namespace peerlane::python {

/// The future of a `receive_message`. When asyncio gives up on it before the program has seen its
/// outcome, it leaves the queue and takes no message; its next use posts it again.
class PyMessage : public PyFuture {
 public:
  /// Posts it. `place` keeps `runtime` alive.
  PyMessage(PlacePtr place, const Runtime& runtime, std::uint64_t id, MessageOptions options);
  PyMessage(const PyMessage&) = delete;
  PyMessage& operator=(const PyMessage&) = delete;
  ~PyMessage();

  /// The program is about to see its outcome, so from now on it stays.
  PyMessage& claim();
  /// From `any_peer` a `Message`, and else its bytes.
  nb::object result();
  /// Claims it if it settles in time.
  bool poll(Timeout limit);

  // Around each `await`.
  void add_waiter();
  void remove_waiter();

 private:
  void post_again();
  void withdraw();
  /// `message` goes to the next receive of its queue that has one and has not shown it, and so on.
  /// Returns the one that is left over, which is the newest.
  Future<Bytes> pass_on(Future<Bytes> message);
  [[nodiscard]] bool has_message() const;

  const Runtime& runtime_;
  std::uint64_t id_;
  MessageOptions options_;
  Time deadline_;
  /// A task that is cancelled before its first step never awaits, and only drops the future.
  bool is_of_event_loop_;
  bool is_posted_ = true;
  bool is_claimed_ = false;
  unsigned waiters_ = 0;  ///< Tasks.
  unsigned pollers_ = 0;  ///< Threads, which use its future without the GIL.
  std::list<PyMessage*>::iterator position_;
};

}  // namespace peerlane::python
