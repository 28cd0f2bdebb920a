#include <cstring>

#include "python/native/handles.hpp"

namespace peerlane::python {
namespace {

void translate(const std::exception_ptr& thrown, void* make_error) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyErr_Clear();  // Python is called next.
    // A message may quote a compiler or a peer, whose text need not be UTF-8.
    const nb::object text = nb::steal(PyUnicode_DecodeUTF8(
        error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "backslashreplace"));
    const nb::object made =
        nb::steal(PyObject_CallFunction(static_cast<PyObject*>(make_error), "sO",
                                        std::string(to_string(error.code())).c_str(), text.ptr()));
    if (made.is_valid()) PyErr_SetObject(made.type().ptr(), made.ptr());
  }
}

}  // namespace
}  // namespace peerlane::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace peerlane::python;
  nb::set_leak_warnings(false);  // A daemon thread or another library may hold a handle at exit.
  nb::register_exception_translator(translate, package("peerlane._errors", "from_native").ptr());
  module.attr("__version__") = PEERLANE_VERSION;
  bind_future(module);
  bind_buffer(module);
  auto device = bind_device(module);
  bind_kernel(module, device);
  bind_launch(module, device);
  bind_tensor_map(module, device);
  bind_builtins(module);
  bind_runtime(module);
}
