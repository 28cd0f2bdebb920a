// Exposures, and the accesses to them.
#include <nanobind/stl/pair.h>

#include "python/native/array.hpp"
#include "python/native/future.hpp"
#include "python/native/ranks.hpp"
#include "python/native/records.hpp"

namespace peerlane::python {
namespace {

struct PyExposure {
  PlacePtr place;
  Exposure exposure;
  std::string name;
};

/// On the first device that takes it.
PyBuffer wrapped_anywhere(nb::handle runtime, nb::handle data) {
  Failure refusal;
  for (const PlacePtr& place : places_of(runtime)) {
    try {
      return wrapped(data, place);
    } catch (const Error& error) {
      if (error.code() != Errc::invalid_argument) throw;
      if (!refusal) refusal = current_failure();
    }
  }
  raise(refusal->code(), "expose: {}", refusal->what());
}

PyExposure expose(nb::handle runtime, const std::string& name, nb::handle data, bool writable,
                  nb::handle stream) {
  const PyBuffer exposed = wrapped_anywhere(runtime, data);
  if (writable) check_writable(exposed.traits);
  Ordering ordering = begin_call(*exposed.place, stream);
  ordering.follow(exposed.traits, *exposed.place);
  const std::shared_ptr<const Runtime> owner = runtime_of(runtime);
  return {exposed.place, unlocked([&] {
            return detail::Handles::expose(*owner, name, exposed.buffer,
                                           exposed.traits.known_manifest(),
                                           {writable, ordering.start()}, nullptr);
          }),
          name};
}

PyFuture look_up(nb::handle runtime, const std::string& peer, const std::string& name,
                 nb::handle timeout) {
  RemoteOptions options;
  if (!timeout.is_none()) options.timeout = timeout_from(timeout);
  const std::shared_ptr<const Runtime> own = runtime_of(runtime);
  return {places_of(runtime).front(), unlocked([&] { return own->remote(peer, name, options); })};
}

PyTransfer access(const PyDevice& self, Use use, nb::handle data, const PyRemote& remote,
                  nb::handle stream, nb::handle timeout, nb::handle route, nb::handle notify) {
  Ordering ordering = begin_call(*self.place, stream);
  const Operand own = operand(data, self.place, use, ordering);
  const TransferOptions usual = transfer_options(ordering, {}, timeout, route);
  AccessOptions options{usual.stream, usual.timeout, usual.route};
  std::optional<HostBytes> message;
  if (!notify.is_none()) {
    std::pair<std::uint64_t, nb::handle> given;
    if (!nb::try_cast(notify, given))
      throw nb::type_error("`notify` is a message's id and its bytes, as in (7, b\"done\")");
    options.notify = {given.first, message.emplace(given.second, Use::read).bytes};
  }
  return submit<PyTransfer>(self.place, ordering, [&] {
    return detail::Handles::access(
        self.place->device, use == Use::read ? Side::send : Side::receive, own.buffer,
        own.traits.known_manifest(), remote.remote, remote.traits.known_manifest(), options);
  });
}

}  // namespace

void bind_one_sided(nb::module_& module, nb::handle runtime, nb::class_<PyDevice>& device) {
  const auto stream = "stream"_a = nb::none();
  const auto timeout = "timeout"_a = nb::none();
  const auto route = "route"_a = nb::none();
  const auto notify = "notify"_a = nb::none();
  nb::class_<PyExposure>(module, "Exposure", nb::is_final())
      .def("withdraw",
           [](const PyExposure& self) {
             return PyFuture(self.place, unlocked([&] { return self.exposure.withdraw(); }));
           })
      .def("__repr__", [](const PyExposure& self) {
        return repr_on("Exposure", self, ": " + quote(self.name));
      });
  nb::cpp_function_def(expose, nb::scope(runtime), nb::name("expose"), nb::is_method(), "name"_a,
                       "data"_a, nb::kw_only(), "writable"_a = false, stream);
  nb::cpp_function_def(look_up, nb::scope(runtime), nb::name("remote"), nb::is_method(), "peer"_a,
                       "name"_a, nb::kw_only(), timeout);
  device
      .def(
          "get",
          [](const PyDevice& self, const PyRemote& from, nb::handle to, nb::handle on,
             nb::handle limit, nb::handle by, nb::handle message) {
            return access(self, Use::write, to, from, on, limit, by, message);
          },
          "source"_a, "to"_a, nb::kw_only(), stream, timeout, route, notify)
      .def(
          "put",
          [](const PyDevice& self, nb::handle from, const PyRemote& to, nb::handle on,
             nb::handle limit, nb::handle by, nb::handle message) {
            return access(self, Use::read, from, to, on, limit, by, message);
          },
          "source"_a, "to"_a, nb::kw_only(), stream, timeout, route, notify);
}

}  // namespace peerlane::python
