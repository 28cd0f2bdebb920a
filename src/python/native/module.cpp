#include <cstring>

#include "python/native/handles.hpp"

namespace peerlane::python {
namespace {

void translate(const std::exception_ptr& thrown, void* classes) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // A message may quote a compiler or a peer, whose text need not be UTF-8.
    const nb::object text = nb::steal(PyUnicode_DecodeUTF8(
        error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "backslashreplace"));
    PyObject* const type = PyDict_GetItemString(static_cast<PyObject*>(classes),
                                                std::string(to_string(error.code())).c_str());
    PyErr_SetObject(type != nullptr ? type : PyExc_RuntimeError, text.ptr());
  }
}

}  // namespace
}  // namespace peerlane::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace peerlane::python;
  nb::set_leak_warnings(false);  // A daemon thread or another library may hold a handle at exit.
  nb::register_exception_translator(translate, package("peerlane._errors", "BY_CODE").ptr());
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
