#include "python/native/interpreter.hpp"

#include <unistd.h>

#include <atomic>
#include <map>

#include "base/binding.hpp"
#include "base/failure.hpp"

namespace peerlane::python {
namespace {

struct Dropped {
  void* what;
  void (*release)(void*);
  Dropped* next;
};

// Without a lock, which a fork could leave held.
std::atomic<Dropped*> dropped{nullptr};
std::atomic<bool> leaving{false};
thread_local PyObject* interruption = nullptr;

/// Before 3.14, Python unwinds a thread that wants the GIL while it exits, and that would abort the
/// process at the first destructor. This stops the unwinding, as later versions do.
template <class Call>
[[gnu::noinline]] void park_if_unwound(Call call) {
  struct Trap {
    bool armed = true;
    ~Trap() {
      while (armed) pause();  // NOLINT(bugprone-infinite-loop): until the process ends
    }
  } trap;
  call();
  trap.armed = false;
}

/// `call` returns a new reference, or sets Python's error.
template <class Call>
nb::object from_python(Call call) {
  PyObject* result = nullptr;
  park_if_unwound([&] { result = call(); });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

int collect_for_main_thread(void* /*unused*/) {
  collect();
  return 0;
}

void release_under_gil(void* what, void (*release)(void*)) {
  if (!leaving && PyGILState_Check() != 0) return park_if_unwound([&] { release(what); });
  Dropped* older = dropped.load();
  auto* const node = new Dropped{what, release, older};
  while (!dropped.compare_exchange_weak(older, node)) node->next = older;
  if (older == nullptr && !leaving && PyGILState_GetThisThreadState() == nullptr)
    Py_AddPendingCall(collect_for_main_thread, nullptr);
}

}  // namespace

Unlocked::~Unlocked() {
  park_if_unwound([this] { PyEval_RestoreThread(state_); });
  collect();
}

bool defer_interruption(const nb::python_error& error) {
  if (error.matches(PyExc_Exception)) return false;
  if (interruption == nullptr) interruption = error.value().inc_ref().ptr();
  return true;
}

void note_call_stack() {
  const auto text_of = [](PyObject* text) {
    const nb::object bytes =
        nb::steal(PyUnicode_AsEncodedString(text, "utf-8", "backslashreplace"));
    if (!bytes.is_valid()) throw nb::python_error();
    return std::string(PyBytes_AsString(bytes.ptr()));
  };
  std::string lines;
  nb::object held = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (std::size_t count = 0; held.is_valid() && count < CallStack::max_frames; ++count) {
    auto* const frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    PyCodeObject* const code = PyFrame_GetCode(frame);
    const nb::object owner = nb::steal(reinterpret_cast<PyObject*>(code));
    lines += fmt::format("\n  File \"{}\", line {}, in {}", text_of(code->co_filename),
                         PyFrame_GetLineNumber(frame), text_of(code->co_name));
    held = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  CallStack::substitute(std::move(lines));
}

void resume_interruption() {
  if (interruption == nullptr) return;
  const nb::object raised = nb::steal(std::exchange(interruption, nullptr));
  PyErr_SetObject(raised.type().ptr(), raised.ptr());
  throw nb::python_error();
}

std::shared_ptr<const void> owner_of(void* what, void (*release)(void*)) {
  return {what, detail::DroppedAnywhere{release_under_gil, release}};
}

std::shared_ptr<const void> owner_of(nb::handle object) {
  return owner_of(object.inc_ref().ptr(),
                  [](void* last) { Py_DECREF(static_cast<PyObject*>(last)); });
}

void collect() noexcept {
  if (dropped.load(std::memory_order_relaxed) == nullptr) return;
  for (Dropped* next = dropped.exchange(nullptr); next != nullptr;) {
    const std::unique_ptr<Dropped> node(std::exchange(next, next->next));
    park_if_unwound([&] { node->release(node->what); });
  }
}

void leave() noexcept { leaving = true; }

bool is_leaving() noexcept { return leaving; }

void with_gil(const std::function<void()>& call) {
  if (leaving && PyGILState_GetThisThreadState() == nullptr) return;
  PyGILState_STATE state{};
  park_if_unwound([&] { state = PyGILState_Ensure(); });
  const std::unique_ptr<PyGILState_STATE, void (*)(const PyGILState_STATE*)> held(
      &state, [](const PyGILState_STATE* before) { PyGILState_Release(*before); });
  call();
}

nb::handle package(const char* module, const char* name) {
  // Not a static for each caller: an import may give up the GIL, and a second thread would then
  // wait for the static while it holds that.
  static auto& known = *new std::map<std::pair<const char*, const char*>, nb::handle>;
  nb::handle& found = known[{module, name}];
  if (!found.is_valid())
    found = nb::getattr(from_python([&] { return PyImport_ImportModule(module); }), name).release();
  return found;
}

nb::object call_python(nb::handle function, const nb::tuple& arguments) {
  return from_python([&] { return PyObject_CallObject(function.ptr(), arguments.ptr()); });
}

}  // namespace peerlane::python
