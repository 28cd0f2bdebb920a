#include "python/native/stream.hpp"

#include "base/binding.hpp"
#include "base/extent.hpp"
#include "python/native/recorder.hpp"

namespace peerlane::python {
namespace {

/// Beside 0, CUDA has 1 as a name for the same stream, and 2 for the thread's own default one.
constexpr std::uintptr_t per_thread = 2;

Stream stream_at(std::uintptr_t handle, const Place& place) {
  return place.is_host && handle <= per_thread ? nullptr : gpu_stream(handle);
}

}  // namespace

Stream gpu_stream(std::uintptr_t handle) {
  if (handle > per_thread) return pointer_to(handle);
  return pointer_to(handle == per_thread ? detail::own_per_thread_stream
                                         : detail::own_default_stream);
}

HeldStream stream_from(nb::handle given, const Place& place) {
  if (given.is_none()) return {};
  nb::object number = nb::borrow(given);
  if (!PyLong_CheckExact(given.ptr())) {
    static const nb::handle pytorch = interned("cuda_stream");
    static const nb::handle cupy = interned("ptr");
    static const nb::handle protocol = interned("__cuda_stream__");
    number = nb::getattr(given, pytorch, nb::handle());
    if (!number.is_valid()) number = nb::getattr(given, cupy, nb::handle());
    if (!number.is_valid() && nb::hasattr(given, protocol))
      number = call_python(given.attr(protocol))[1];
  }
  std::uintptr_t handle = 0;
  if (!number.is_valid() || !nb::try_cast(number, handle))
    throw nb::type_error("a stream is one of PyTorch, CuPy or cuda.core, or its handle as an int");
  if (int gpu = -1; handle <= per_thread && place.ordinal >= 0 && !number.is(given)) {
    static const nb::handle device_index = interned("device_index");
    const nb::object index = nb::getattr(given, device_index, nb::handle());
    if (index.is_valid() && nb::try_cast(index, gpu) && gpu != place.ordinal) {
      raise(Errc::invalid_argument,
            "the stream is the default one of cuda:{}, and the operation is on cuda:{}; pass a "
            "stream of that GPU, or one that is no default",
            gpu, place.ordinal);
    }
  }
  return {stream_at(handle, place), nb::borrow(given)};
}

HeldStream stream_now(const CurrentStream& current, const Place& place) {
  const auto& [exchange, device_id, function] = current;
  if (exchange == nullptr) return stream_from(call_python(function), place);
  void* handle = nullptr;
  if (exchange->current_work_stream(kDLCUDA, device_id, &handle) != 0) throw nb::python_error();
  return {stream_at(address_of(handle), place)};
}

Ordering::Ordering(nb::handle stream, const Place& place)
    : start_(stream_from(stream, place)), chosen_(static_cast<bool>(start_.stream)) {
  if (Recorder* const recorder = chosen_ ? Recorder::of(place) : nullptr)
    recorder->streams.named.push_back(start_);
}

void Ordering::follow(const CurrentStream& current, const Place& place) {
  if (current == current_) return;
  if (!current_) current_ = current;
  if (chosen_) return;
  HeldStream now = stream_now(current, place);
  if (start_.stream && start_.stream.handle() != now.stream.handle()) {
    raise(Errc::invalid_argument,
          "the arrays come from frameworks whose current streams differ; order one after the "
          "other, and pass it as `stream`");
  }
  start_ = std::move(now);
  if (Recorder* const recorder = Recorder::of(place))
    placeholder_ = recorder->placeholder_for(current, place);
}

}  // namespace peerlane::python
