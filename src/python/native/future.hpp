#pragma once

#include "api/handles.hpp"
#include "python/native/stream.hpp"

namespace peerlane::python {

/// Any `Future<T>`, and the streams that `wait()` orders.
class PyFuture {
 public:
  enum class Result { none, bytes, list_of_bytes, report, seconds };

  /// `place` is the device that it runs on.
  template <class T>
  PyFuture(PlacePtr place, const Future<T>& future, Ordering ordering = {})
      : place_(std::move(place)),
        ticket_(detail::Handles::ticket(future)),
        ordering_(std::move(ordering)),
        result_(std::is_void_v<T>                       ? Result::none
                : std::is_same_v<T, Bytes>              ? Result::bytes
                : std::is_same_v<T, std::vector<Bytes>> ? Result::list_of_bytes
                : std::is_same_v<T, Report>             ? Result::report
                                                        : Result::seconds) {}

  [[nodiscard]] nb::object get() const;
  [[nodiscard]] bool wait_for(Timeout limit) const;
  void wait() const;
  void wait_on(nb::handle stream) const;
  [[nodiscard]] const detail::Ticket& ticket() const { return ticket_; }

 private:
  void settle() const;
  void order(Stream stream) const;

  PlacePtr place_;
  detail::Ticket ticket_;
  Ordering ordering_;
  Result result_;
};

struct PyTransfer : PyFuture {
  using PyFuture::PyFuture;
};

/// Makes an operation without the GIL, since a full queue slows its caller.
template <class Made = PyFuture, class Call>
Made submit(const PlacePtr& place, Ordering& ordering, Call call) {
  const auto future = unlocked(call);
  return Made(place, future, std::move(ordering));
}

/// The options that `send`, `receive` and `copy` share. A `timeout` of None is the default.
TransferOptions transfer_options(const Ordering& ordering, std::string peer, nb::handle timeout,
                                 nb::handle route);

}  // namespace peerlane::python
