#include "python/native/future.hpp"

#include <cstdio>

#include "base/clock.hpp"
#include "python/native/records.hpp"
#include "runtime/rank_calls.hpp"

namespace peerlane::python {
namespace {

struct FatalFailures {
  std::shared_ptr<std::atomic<bool>> are_fatal = std::make_shared<std::atomic<bool>>(true);
};

int show_bytes(PyObject* self, Py_buffer* view, int flags) {
  const Bytes& bytes = *nb::inst_ptr<Bytes>(self);
  static std::byte nothing;
  return PyBuffer_FillInfo(view, self,
                           bytes.empty() ? &nothing : const_cast<std::byte*>(bytes.data()),
                           static_cast<Py_ssize_t>(bytes.size()), 1, flags);
}

nb::object result_of(const Future<void>& /*future*/) { return nb::none(); }
nb::object result_of(const Future<Bytes>& future) { return memoryview_of(future.get()); }

nb::object result_of(const Transfer& transfer) { return report_record(transfer.get()); }

template <class T>
nb::object result_of(const Future<T>& future) {
  return record(future.get());
}

nb::object result_of(const Future<std::vector<Bytes>>& future) {
  nb::list parts;
  for (Bytes& part : future.get()) parts.append(memoryview_of(std::move(part)));
  return parts;
}

}  // namespace

nb::object memoryview_of(Bytes bytes) {
  PyObject* const view = PyMemoryView_FromObject(nb::cast(std::move(bytes)).ptr());
  if (view == nullptr) throw nb::python_error();
  return nb::steal(view);
}

void call_when_ready(const PyFuture& future, nb::handle self, const nb::callable& callback) {
  const auto call = [held = owner_of(self), function = owner_of(callback)] {
    const bool within_on_ready = PyGILState_Check() != 0;
    with_gil([&] {
      try {
        call_python(object_of(function), nb::make_tuple(object_of(held)));
      } catch (nb::python_error& error) {
        if (!within_on_ready || !defer_interruption(error))
          error.discard_as_unraisable(object_of(function));
      }
    });
  };
  future.ticket().on_ready(call);
  resume_interruption();
}

const detail::Ticket& PyFuture::ticket() const {
  return *std::visit([](const auto& future) { return &detail::Handles::ticket(future); }, future_);
}

const detail::Completion& PyFuture::completion() const {
  return *std::visit([](const auto& future) { return &detail::Handles::completion(future); },
                     future_);
}

bool PyFuture::wait_for(Timeout limit) const {
  if (completion().settled()) return true;
  if (limit.count() <= 0) return false;
  const Time deadline = after(Clock::now(), limit);
  bool settled = false;
  wait_until([&] {
    settled =
        ticket().wait_for(std::min<Clock::duration>(deadline - Clock::now(), signal_interval));
    return settled || Clock::now() >= deadline;
  });
  return settled;
}

void PyFuture::settle() const {
  std::ignore = wait_for(forever);
  collect();
  ticket().get();
}

nb::object PyFuture::get() const {
  settle();
  const auto convert = [&]<class Each>(const Each& future) {
    if constexpr (std::is_same_v<Each, Future<Remote>>) {
      const Remote remote = future.get();
      return nb::cast(
          PyRemote{place_, remote, {.manifest = detail::Handles::view(remote).exposed->manifest}});
    } else {
      return result_of(future);
    }
  };
  return std::visit(convert, future_);
}

std::string PyFuture::repr() const {
  std::string state;
  const Failure refusal = attempt([&] {
    const detail::Completion& outcome = completion();
    state = !outcome.settled() ? "pending"
            : is_captured()    ? "captured"
            : outcome.failure  ? fmt::format("failed: {}", to_string(outcome.failure->code()))
                               : "succeeded";
  });
  if (refusal)
    state =
        refusal->code() == Errc::unavailable ? "inherited through fork()" : "of a recorded call";
  return fmt::format("<peerlane.{} {}>",
                     std::holds_alternative<Transfer>(future_) ? "Transfer" : "Future", state);
}

bool PyFuture::is_captured() const { return runtime::is_captured(completion()); }

void PyFuture::note_unconfirmed() const {
  if (!std::exchange(was_unconfirmed_, true) && !is_captured())
    place_->unconfirmed.add(ticket(), completion());
}

void PyFuture::order(Stream stream) const {
  wait_until([&] {
    return detail::Handles::wait_on_until(ticket(), stream, coarse_now() + signal_interval);
  });
  note_unconfirmed();
}

void PyFuture::wait() const {
  const Stream first = ordering_.start();
  if (place_->is_host || !first) return settle();
  order(first);
  if (!ordering_.current()) return;
  const HeldStream now = stream_now(ordering_.current(), *place_);
  if (now.stream.handle() != first.handle()) order(now.stream);
}

void PyFuture::wait_on(nb::handle stream) const {
  const HeldStream held = stream_from(stream, *place_);
  if (place_->is_host) settle();  // There it would block out of a signal's reach.
  order(held.stream);
}

void PyFuture::enqueue(Stream stream,
                       const std::function<void(const Failure&)>& before_release) const {
  wait_until([&] {
    return detail::Handles::enqueue_wait(ticket(), stream, coarse_now() + signal_interval,
                                         before_release);
  });
}

void PyFuture::enqueue_wait(nb::handle stream) const {
  enqueue(stream_from(stream, *place_).stream, {});
  note_unconfirmed();
}

void PyFuture::enqueue_wait_or_exit(const std::shared_ptr<std::atomic<bool>>& is_fatal) const {
  if (!ordering_.current() || (completion().settled() && !is_captured())) return settle();
  const HeldStream now = stream_now(ordering_.current(), *place_);
  if (is_captured()) order(now.stream);  // It throws a failure that is known.
  enqueue(now.stream, [is_fatal, can_raise = !is_captured()](const Failure& failure) {
    if (!*is_fatal) return;
    // No handler may run: the main thread may be waiting for that very stream.
    std::fprintf(
        stderr,
        "peerlane: %s\npeerlane: a stream waits for that transfer, so this process ends.%s\n",
        failure->what(),
        can_raise ? " To get an exception from wait() instead, set PEERLANE_BLOCKING_WAIT=1." : "");
    std::_Exit(1);
  });
}

TransferOptions transfer_options(const Ordering& ordering, std::string peer, nb::handle timeout,
                                 nb::handle route) {
  TransferOptions options{.stream = ordering.start(), .peer = std::move(peer)};
  if (!timeout.is_none()) options.timeout = timeout_from(timeout);
  options.route = route_from(route);
  return options;
}

void bind_future(nb::module_& module) {
  static std::array<PyType_Slot, 2> slots{{{Py_bf_getbuffer, reinterpret_cast<void*>(show_bytes)}}};
  std::ignore = nb::class_<Bytes>(module, "_Bytes", nb::type_slots(slots.data()));

  nb::class_<FatalFailures>(module, "_FatalFailures", nb::is_final())
      .def(nb::init())
      .def("end", [](const FatalFailures& self) { *self.are_fatal = false; })
      .def("enqueue_wait", [](const FatalFailures& self, const PyFuture& future) {
        future.enqueue_wait_or_exit(self.are_fatal);
      });

  nb::class_<PyFuture>(module, "Future", nb::is_generic())
      .def("__repr__", &PyFuture::repr)
      .def_prop_ro("_is_captured", &PyFuture::is_captured)
      .def("get", &PyFuture::get)
      .def("wait", &PyFuture::wait)
      .def("wait_on", &PyFuture::wait_on, "stream"_a)
      .def("enqueue_wait", &PyFuture::enqueue_wait, "stream"_a)
      .def(
          "wait_for",
          [](const PyFuture& self, nb::handle limit) { return self.wait_for(timeout_from(limit)); },
          "timeout"_a)
      .def(
          "on_ready",
          [](nb::pointer_and_handle<PyFuture> self, const nb::callable& callback) {
            call_when_ready(*self.p, self.h, callback);
          },
          "callback"_a)
      .def("__await__", [](nb::handle self) {
        return call_package("peerlane._asyncio", "result_of", self).attr("__await__")();
      });
  nb::class_<PyTransfer, PyFuture>(module, "Transfer").def("cancel", [](const PyTransfer& self) {
    return unlocked([&] { return self.ticket().cancel(); });
  });
}

}  // namespace peerlane::python
