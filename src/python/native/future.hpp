#pragma once

#include <variant>

#include "api/handles.hpp"
#include "python/native/loan.hpp"
#include "python/native/stream.hpp"

namespace peerlane::python {

/// Any `Future<T>`, and the streams that `wait()` orders.
class PyFuture {
 public:
  using Any = std::variant<Future<void>, Future<Bytes>, Future<std::vector<Bytes>>, Transfer,
                           Future<std::chrono::nanoseconds>, Future<Remote>>;

  /// `place` is the device that it runs on.
  PyFuture(PlacePtr place, Any future, Ordering ordering = {})
      : place_(std::move(place)), future_(std::move(future)), ordering_(std::move(ordering)) {}

  [[nodiscard]] nb::object get() const;
  [[nodiscard]] bool wait_for(Timeout limit) const;
  /// Its state. A failure does not count as seen by this.
  [[nodiscard]] std::string repr() const;
  void wait() const;
  void wait_on(nb::handle stream) const;
  void enqueue_wait(nb::handle stream) const;
  /// The same for its arrays' current stream. If it then fails while `is_fatal` holds, the process
  /// ends, and that stream never goes on.
  void enqueue_wait_or_exit(const std::shared_ptr<std::atomic<bool>>& is_fatal) const;
  [[nodiscard]] const detail::Ticket& ticket() const;
  /// Whether it is part of a CUDA graph, and so has no outcome of its own.
  [[nodiscard]] bool is_captured() const;

 protected:
  [[nodiscard]] const detail::Completion& completion() const;
  [[nodiscard]] Any& future() { return future_; }
  /// Waits, and throws its failure.
  void settle() const;

 private:
  void order(Stream stream) const;
  void note_unconfirmed() const;
  void enqueue(Stream stream, const std::function<void(const Failure&)>& before_release) const;

  PlacePtr place_;
  Any future_;
  Ordering ordering_;
  mutable bool was_unconfirmed_ = false;
};

struct PyTransfer : PyFuture {
  using PyFuture::PyFuture;
};

struct PyRun : PyFuture {
  using PyFuture::PyFuture;
};

/// `order_writes_after`, for a copy to another GPU: now, or before each run of the plan that is
/// being recorded. `any` is a place of its runtime.
void order_copy_after(const Buffer& destination, const Place& any, int ordinal, Stream stream);

nb::object memoryview_of(Bytes bytes);

/// `Future.on_ready`. `self` is the object that holds `future`.
void call_when_ready(const PyFuture& future, nb::handle self, const nb::callable& callback);

/// The first step of each call that gives a device work, or takes its memory. Throws a failure that
/// came after a `wait()` had returned.
inline void begin_call(const Place& place) {
  place.unconfirmed.raise_failure();
  retry_loans();
}

/// The same, for a call that takes a `stream`.
inline Ordering begin_call(const Place& place, nb::handle stream) {
  begin_call(place);
  return {stream, place};
}

/// Makes an operation without the GIL, since a full queue slows its caller.
template <class Made = PyFuture, class Call>
Made submit(const PlacePtr& place, Ordering& ordering, Call call) {
  auto future = unlocked(call);
  return Made(place, std::move(future), std::move(ordering));
}

/// The options that `send`, `receive` and `copy` share. A `timeout` of None is the default.
TransferOptions transfer_options(const Ordering& ordering, std::string peer, nb::handle timeout,
                                 nb::handle route);

}  // namespace peerlane::python
