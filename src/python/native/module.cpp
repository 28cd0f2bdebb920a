#include "python/native/handles.hpp"
#include "python/native/ranks.hpp"

namespace peerlane::python {
namespace {

void translate(const std::exception_ptr& thrown, void* /*unused*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object text = text_from(error.what());
    try {
      const nb::object made = call_package("peerlane._errors", "from_native",
                                           std::string(to_string(error.code())), text);
      PyErr_SetObject(made.type().ptr(), made.ptr());
    } catch (nb::python_error& raised) {
      raised.restore();
    }
  }
}

}  // namespace
}  // namespace peerlane::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace peerlane::python;
  nb::set_leak_warnings(false);  // A daemon thread or another library may hold a handle at exit.
  nb::register_exception_translator(translate);
  module.attr("__version__") = PEERLANE_VERSION;
  bind_future(module);
  bind_message(module);
  bind_buffer(module);
  auto device = bind_device(module);
  bind_kernel(module, device);
  bind_launch(module, device);
  bind_tensor_map(module, device);
  bind_builtins(module);
  auto runtime = bind_runtime(module);
  bind_one_sided(module, runtime, device);
  bind_plan(module, runtime);
  bind_ranks(module);
}
