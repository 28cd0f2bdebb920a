// `Runtime.record`, and its plans.
#include <nanobind/stl/pair.h>

#include <algorithm>

#include "python/native/future.hpp"
#include "python/native/ranks.hpp"
#include "python/native/recorder.hpp"

namespace peerlane::python {
namespace {

using detail::Handles;

struct PyPlan {
  std::vector<PlacePtr> places;  ///< Those that its calls use, or else the first.
  std::shared_ptr<const PlanStreams> streams;
  Plan plan;
  bool touches_host = false;  ///< In a call that follows no stream, and whose own `wait()` blocks.
};

bool touches_host(const detail::Call& call) {
  return !call.options.stream && std::ranges::any_of(call.views, [](const detail::HeldView& view) {
    return view.memory && view.memory->in_place;
  });
}

PyPlan record_plan(nb::handle runtime, const nb::callable& post) {
  const std::vector<PlacePtr> places = places_of(runtime);
  const std::shared_ptr<const Runtime> own = runtime_of(runtime);
  const auto streams = std::make_shared<PlanStreams>();
  std::vector<detail::Call> calls = Handles::record(*own, [&] {
    const Recorder recorder(places, *streams);
    call_python(post);
  });
  std::vector<bool> is_used(places.size());
  for (const detail::Call& call : calls) {
    is_used[call.device] = true;
    if (!call.views.empty() && call.views.front().memory)
      is_used[call.views.front().memory->device] = true;
  }
  const bool on_host = std::ranges::any_of(calls, touches_host);
  PyPlan made{
      {}, streams, unlocked([&] { return Handles::plan(*own, std::move(calls)); }), on_host};
  std::ranges::copy_if(places, std::back_inserter(made.places),
                       [&](const PlacePtr& place) { return is_used[place->index]; });
  if (made.places.empty()) made.places.push_back(places.front());
  return made;
}

/// The checks of the recorded call must hold for its new view too.
void check_alike(const Traits& recorded, const Traits& now) {
  if (!recorded.read_only) check_writable(now);
  if (recorded.manifest.encoded() != now.manifest.encoded())
    raise(Errc::invalid_argument,
          "run: a new view has other types or parts than the recorded one; make the two alike");
  if (!std::ranges::is_permutation(recorded.streams, now.streams))
    raise(Errc::invalid_argument,
          "run: a new view follows another framework's stream than the recorded one; make the two "
          "of the same array");
}

RunOptions options_of(const std::vector<std::pair<nb::object, nb::object>>& views) {
  RunOptions options;
  for (const auto& [recorded, now] : views) {
    const auto* const old_buffer = instance<PyBuffer>(recorded);
    const auto* const new_buffer = instance<PyBuffer>(now);
    const auto* const old_remote = instance<PyRemote>(recorded);
    const auto* const new_remote = instance<PyRemote>(now);
    if (old_buffer != nullptr && new_buffer != nullptr) {
      check_alike(old_buffer->traits, new_buffer->traits);
      options.views.emplace_back(old_buffer->buffer, new_buffer->buffer);
    } else if (old_remote != nullptr && new_remote != nullptr) {
      check_alike(old_remote->traits, new_remote->traits);
      options.remotes.emplace_back(old_remote->remote, new_remote->remote);
    } else {
      throw nb::type_error(
          "each of `views` is two Buffers or two Remotes: the recorded, and the new");
    }
  }
  return options;
}

/// The view that a run takes for a recorded one.
const Buffer& replaced(const Buffer& recorded, const RunOptions& options) {
  const detail::View view = Handles::view(recorded);
  for (const auto& [old, now] : options.views) {
    const detail::View other = Handles::view(old);
    if (other.memory->device == view.memory->device && other.extent == view.extent &&
        other.layout == view.layout)
      return now;
  }
  return recorded;
}

/// A default stream is that of each operation's own GPU, so `wait()` can name just one's.
bool has_one_gpu(const PyPlan& self) {
  return std::ranges::all_of(self.places, [&](const PlacePtr& place) {
    return !place->is_host && place->ordinal == self.places.front()->ordinal;
  });
}

PyRun run_plan(const PyPlan& self, nb::handle stream,
               const std::vector<std::pair<nb::object, nb::object>>& views) {
  for (const PlacePtr& place : self.places) begin_call(*place);
  const PlacePtr& first = self.places.front();
  Recorder* const recorder = Recorder::of(*first);
  Ordering ordering(stream, *first);
  RunOptions options = options_of(views);
  options.stream = ordering.start();

  detail::RunRequest request;
  boost::container::small_vector<Ordering, 2> orderings;
  for (const PlanStreams::Followed& followed : self.streams->followed) {
    Ordering& each = orderings.emplace_back(stream, *followed.place);
    each.follow(followed.current, *followed.place);
    request.streams.emplace_back(followed.placeholder(), each.start());
  }
  if (recorder != nullptr)
    std::ranges::copy(self.streams->named, std::back_inserter(recorder->streams.named));
  for (const auto& [buffer, ordinal, placeholder] : self.streams->destinations) {
    if (!stream.is_none()) break;
    order_copy_after(replaced(buffer, options), *first, ordinal, request.stream_for(placeholder));
  }
  if (orderings.size() == 1) ordering = orderings.front();
  if (orderings.size() > 1 || !has_one_gpu(self) || !self.streams->named.empty() ||
      self.touches_host)
    ordering = {};
  return submit<PyRun>(first, ordering, [&] {
    return Future<void>(Handles::run(self.plan, options, std::move(request), nullptr));
  });
}

}  // namespace

void order_copy_after(const Buffer& destination, const Place& any, int ordinal, Stream stream) {
  if (Recorder* const recorder = Recorder::of(any))
    return recorder->streams.destinations.push_back({destination, ordinal, stream});
  unlocked([&] { order_writes_after(destination, ordinal, stream); });
}

void bind_plan(nb::module_& module, nb::handle runtime) {
  nb::class_<PyRun, PyFuture>(module, "Run").def("cancel", [](const PyRun& self) {
    return unlocked([&] { return self.ticket().cancel(); });
  });
  nb::class_<PyPlan>(module, "Plan", nb::is_final())
      .def("run", run_plan, nb::kw_only(), "stream"_a = nb::none(), "views"_a = nb::tuple())
      .def("__repr__", [](const PyPlan& self) {
        return fmt::format("<peerlane.Plan of {} calls>", Handles::planned(self.plan).calls.size());
      });
  runtime.attr("record") = nb::cpp_function(record_plan, nb::scope(runtime), nb::name("record"),
                                            nb::is_method(), "post"_a);
}

}  // namespace peerlane::python
