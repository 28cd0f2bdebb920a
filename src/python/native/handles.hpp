// What Python's objects hold: a C++ handle, and the runtime that must stay open for it.
#pragma once

#include <fmt/ranges.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <peerlane/peerlane.hpp>

#include <future>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "base/failure.hpp"
#include "python/native/interpreter.hpp"
#include "python/native/traits.hpp"
#include "python/native/unconfirmed.hpp"

namespace peerlane::python {

using namespace nb::literals;

/// The kernels of one `compile`, `load` or `adopt`. The GIL guards them.
using Module = std::vector<Kernel>;

/// One device of an open runtime.
struct Place {
  Device device;
  std::string name;
  std::size_t index = 0;
  bool is_host = false;
  /// Its number, if it is a GPU of this process on its primary context; else -1.
  int ordinal = -1;
  /// A `sync` that a signal has interrupted. It may yet take a failure, which the next one throws.
  /// The GIL guards it.
  mutable std::vector<std::shared_future<void>> abandoned_syncs{};
  /// Those with a `before_unload` hook, which the runtime empties as it closes. A hook's globals
  /// often hold its kernel, in a cycle that Python cannot see, so it might else never run.
  mutable std::vector<std::weak_ptr<Module>> hooked_modules{};
  mutable Unconfirmed unconfirmed{};
};

/// Shares the ownership of its runtime.
using PlacePtr = std::shared_ptr<const Place>;

struct PyDevice {
  PlacePtr place;
};

struct Loan;

struct PyBuffer {
  [[nodiscard]] PyBuffer with(Buffer view) const {
    return {place, std::move(view), traits.of_view()};
  }

  PlacePtr place;
  Buffer buffer;
  Traits traits{};
  /// To those who took `__cuda_array_interface__`. Their arrays keep this object alive.
  mutable std::shared_ptr<Loan> loan{};
};

struct PyRemote {
  [[nodiscard]] PyRemote with(Remote view) const {
    return {place, std::move(view), traits.of_view()};
  }

  PlacePtr place;  ///< Any of its runtime.
  Remote remote;
  Traits traits{};
};

struct PyTensor {
  PlacePtr place;
  Tensor tensor;
  Traits traits{};
};

struct PyTensorMap {
  PlacePtr place;
  TensorMap map;
  Traits traits{};
};

struct PyKernel {
  std::shared_ptr<const Module> module;
  std::size_t index = 0;
  std::string entry;
};

/// Null unless `object` is just that class. It is quicker than a cast.
template <class T>
const T* instance(nb::handle object) {
  static const nb::handle type = nb::type<T>();
  return object.type().is(type) && nb::inst_ready(object) ? nb::inst_ptr<T>(object) : nullptr;
}

/// The `repr` of a handle that belongs to one device. None asks the library, which may refuse.
template <class Handle>
std::string repr_on(const char* type, const Handle& handle, std::string_view details = {}) {
  return fmt::format("<peerlane.{} on {}{}>", type, handle.place->name, details);
}

/// Starts a call that cannot be interrupted on a thread of its own, so that waiting for it can.
template <class Call>
auto in_background(Call call) {
  std::packaged_task<decltype(call())()> task(std::move(call));
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

template <class Result>
void wait_for_background(const Result& result) {
  wait_until([&] { return result.wait_for(signal_interval) == std::future_status::ready; });
}

void bind_buffer(nb::module_& module);
void bind_builtins(nb::module_& module);
void bind_export(nb::class_<PyBuffer>& buffer);
void bind_future(nb::module_& module);
void bind_message(nb::module_& module);
nb::handle bind_runtime(nb::module_& module);
nb::class_<PyDevice> bind_device(nb::module_& module);
void bind_kernel(nb::module_& module, nb::class_<PyDevice>& device);
void bind_launch(nb::module_& module, nb::class_<PyDevice>& device);
void bind_one_sided(nb::module_& module, nb::handle runtime, nb::class_<PyDevice>& device);
void bind_plan(nb::module_& module, nb::handle runtime);
void bind_tensor_map(nb::module_& module, nb::class_<PyDevice>& device);

}  // namespace peerlane::python
