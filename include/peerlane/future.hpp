#pragma once

#include <peerlane/bytes.hpp>
#include <peerlane/detail/fwd.hpp>
#include <peerlane/stream.hpp>
#include <peerlane/timeout.hpp>

#include <chrono>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

namespace peerlane {

class Remote;
struct Message;
struct Report;

namespace detail {

/// A counted reference to one operation: the untyped part of `Future`.
class Ticket {
 public:
  Ticket() noexcept = default;
  /// Adopts one reference to `completion`.
  Ticket(std::shared_ptr<Service> service, Completion* completion) noexcept
      : service_(std::move(service)), completion_(completion) {}
  Ticket(const Ticket& other) noexcept;
  Ticket(Ticket&& other) noexcept
      : service_(std::move(other.service_)), completion_(std::exchange(other.completion_, {})) {}
  Ticket& operator=(Ticket other) noexcept {
    service_.swap(other.service_);
    std::swap(completion_, other.completion_);
    return *this;
  }
  ~Ticket();

  [[nodiscard]] bool valid() const noexcept { return completion_ != nullptr; }
  void get() const;
  void get(Bytes& result) const;
  void get(std::vector<Bytes>& result) const;
  void get(Message& result) const;
  void get(Remote& result) const;
  void get(Report& result) const;
  void get(std::chrono::nanoseconds& result) const;
  [[nodiscard]] bool wait_for(std::chrono::nanoseconds limit) const;
  void on_ready(std::function<void()> callback) const;
  void wait_on(Stream stream) const;
  void enqueue_wait(Stream stream) const;
  [[nodiscard]] bool cancel() const;

 private:
  friend struct Handles;

  [[nodiscard]] Completion& checked() const;

  std::shared_ptr<Service> service_;
  Completion* completion_ = nullptr;
};

}  // namespace detail

/// The outcome of an operation, which settles exactly once. Thread-safe and copyable; dropping it
/// neither blocks nor cancels.
template <class T>
class Future {
 public:
  /// Refers to no operation; all but `valid()` throw `invalid_argument`.
  Future() noexcept = default;

  [[nodiscard]] bool valid() const noexcept { return ticket_.valid(); }

  /// Waits, then returns the result or throws the failure. May be called any number of times.
  T get() const {  // NOLINT(modernize-use-nodiscard): often called only to wait
    if constexpr (std::is_void_v<T>) {
      ticket_.get();
    } else {
      T result{};
      ticket_.get(result);
      return result;
    }
  }

  /// True once settled, in any way; false if `limit` passes first.
  bool wait_for(Timeout limit) const {  // NOLINT(modernize-use-nodiscard)
    return ticket_.wait_for(limit);
  }

  /// Calls `callback()` or `callback(future)` once settled: at once if it already is, else on the
  /// runtime's callback thread. A callback may use the runtime; while it blocks, it delays only
  /// other callbacks. What it throws is logged.
  template <class Callback>
  void on_ready(Callback callback) const {
    ticket_.on_ready(bound(std::move(callback), *this));
  }

  /// Returns once `stream` is ordered after the operation, and throws a failure known by then.
  /// Only `get()` proves success. A stream that is being captured can wait only for the operations
  /// of that capture.
  void wait_on(Stream stream) const { ticket_.wait_on(stream); }

  /// Orders `stream` after a transfer and returns at once, even before its partner is posted. If
  /// the transfer fails, the stream goes on, and only `get()` and `sync()` tell. For other
  /// operations, also those that a transfer depends on, and on `host`, it may block as `wait_on`
  /// does. Captures are as for `wait_on`.
  void enqueue_wait(Stream stream) const { ticket_.enqueue_wait(stream); }

 protected:
  [[nodiscard]] const detail::Ticket& ticket() const noexcept { return ticket_; }

  template <class Callback, class Self>
  static std::function<void()> bound(Callback callback, const Self& self) {
    const auto held = std::make_shared<Callback>(std::move(callback));  // It may be move-only.
    if constexpr (std::is_invocable_v<Callback&>) {
      return [held] { (*held)(); };
    } else {
      return [held, self] { (*held)(Self(self)); };
    }
  }

 private:
  friend struct detail::Handles;

  detail::Ticket ticket_;
};

}  // namespace peerlane
