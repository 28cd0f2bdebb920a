// Living with the interpreter: its lock, its signals, and its end.
#pragma once

#include <nanobind/nanobind.h>
#include <peerlane/error.hpp>

#include <chrono>
#include <functional>
#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>

#include "base/call_stack.hpp"

namespace peerlane::python {

namespace nb = nanobind;

/// Releases the GIL for a scope. A daemon thread that leaves it while Python exits stays there.
class Unlocked {
 public:
  Unlocked() noexcept : state_(PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked();

 private:
  PyThreadState* state_;
};

/// The library turns whatever a hook or a callback throws into an error of its own, or a line of
/// its log, and an interruption must become neither. If `error` is one (no `Exception`, as
/// `KeyboardInterrupt` and `SystemExit` are none), this keeps it for the thread, and is true.
bool defer_interruption(const nb::python_error& error);
/// Throws what this thread has deferred, if anything. Needs the GIL.
void resume_interruption();

/// With PEERLANE_BACKTRACE: gives Python's stack to the operations that this thread makes next.
/// Needs the GIL.
void note_call_stack();

/// Calls it without the GIL. An interruption of a hook that it ran takes the place of its outcome.
template <class Call>
auto unlocked(Call call) {
  if (CallStack::is_wanted()) note_call_stack();
  const auto run = [&] {
    try {
      const Unlocked scope;
      return call();
    } catch (const Error&) {
      resume_interruption();
      throw;
    }
  };
  if constexpr (std::is_void_v<decltype(call())>) {
    run();
    resume_interruption();
  } else {
    auto result = run();
    resume_interruption();
    return result;
  }
}

/// An owner that calls `release(what)` under the GIL, once its last copy is gone. Any thread may
/// drop it, and none waits for the GIL to do so: the next call into peerlane, or else the main
/// thread, does the work.
std::shared_ptr<const void> owner_of(void* what, void (*release)(void*));
/// The same for a reference. Its pointer is the object.
std::shared_ptr<const void> owner_of(nb::handle object);

inline nb::handle object_of(const std::shared_ptr<const void>& owner) {
  return static_cast<PyObject*>(const_cast<void*>(owner.get()));
}

/// Releases what other threads have dropped. Needs the GIL.
void collect() noexcept;

/// Python is about to exit, so no other thread may ask it for anything.
void leave() noexcept;
bool is_leaving() noexcept;

/// Runs `call` under the GIL, from any thread; but not at all once Python exits.
void with_gil(const std::function<void()>& call);

/// How long a wait may keep a signal from its handler.
inline constexpr std::chrono::milliseconds signal_interval{20};

/// Calls `done()` without the GIL until it is true, and throws what a signal handler raises.
template <class Done>
void wait_until(Done done) {
  while (!unlocked(done)) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

/// A name of a Python module, which is imported once. Both texts must stay where they are.
nb::handle package(const char* module, const char* name);

/// Calls Python code, which may give up the GIL. A daemon thread that is in it while Python exits
/// stays there; in a plain call, it would abort the process.
nb::object call_python(nb::handle function, const nb::tuple& arguments = nb::tuple());

/// From a thread of the library's: calls `function` with the tuple that `arguments` makes under the
/// GIL. What it raises goes to `sys.unraisablehook`.
template <class Arguments>
void call_back(const std::shared_ptr<const void>& function, Arguments arguments) {
  with_gil([&] {
    try {
      call_python(object_of(function), arguments());
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(object_of(function));
    }
  });
}

/// `call_python` of a name of one of the package's modules.
template <class... Arguments>
nb::object call_package(const char* module, const char* name, Arguments&&... arguments) {
  return call_python(package(module, name), nb::make_tuple(std::forward<Arguments>(arguments)...));
}

/// A `str` of the library's text. That may quote a compiler or a peer, and so need not be UTF-8.
inline nb::object text_from(std::string_view text) {
  return nb::steal(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
}

/// A name for look-ups, to be kept in a static.
inline nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

/// What the object's class has under that name, or an invalid object. Unlike `getattr`, it runs no
/// Python, and makes no exception for what is absent.
inline nb::object class_attribute(nb::handle object, nb::handle name) {
  return nb::borrow(_PyType_Lookup(Py_TYPE(object.ptr()), name.ptr()));
}

}  // namespace peerlane::python
