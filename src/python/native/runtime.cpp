#include <nanobind/stl/filesystem.h>
#include <unistd.h>

#include <charconv>

#include "base/binding.hpp"
#include "python/native/array.hpp"
#include "python/native/future.hpp"
#include "python/native/records.hpp"

namespace peerlane::python {
namespace {

/// A runtime, which stays open while Python has any handle of it. Dropped under the GIL.
struct Session {
  Session(Runtime opened, std::string called, bool is_node)
      : runtime(std::move(opened)), label(std::move(called)) {
    for (std::size_t i = 0; i < runtime.device_count(); ++i) {
      const Device device = runtime.device(i);
      Place& place = places.emplace_back(Place{device, device.info().name, i});
      const std::string& name = place.name;
      place.is_host = name == "host";
      if (!is_node && name.starts_with("cuda:") && !name.ends_with("/private"))
        std::from_chars(name.data() + 5, name.data() + name.size(), place.ordinal);
    }
  }
  ~Session() {
    attempt([this] { close(); });
  }

  /// Without the GIL, which the callbacks that it waits for need.
  void close() {
    if (getpid() != process) return;
    closed = true;
    for (const Place& place : places) {
      for (const auto& hooked : std::exchange(place.hooked_modules, {})) {
        if (const auto module = hooked.lock()) module->clear();
      }
    }
    unlocked([&] { runtime.close(); });
  }

  Runtime runtime;
  std::string label;  ///< Its name or its node's URL, if any.
  bool closed = false;
  std::vector<Place> places;
  const pid_t process = getpid();
};

/// For closing them at exit. The GIL guards it.
std::vector<std::weak_ptr<Session>> sessions;

struct PyRuntime {
  PyRuntime(Runtime opened, const std::string& label, bool is_node)
      : session(std::make_shared<Session>(std::move(opened), label, is_node)) {
    std::erase_if(sessions, [](const auto& other) { return other.expired(); });
    sessions.push_back(session);
  }

  [[nodiscard]] PlacePtr place(std::size_t index) const {
    return {session, &session->places[index]};
  }
  Runtime* operator->() const { return &session->runtime; }

  std::shared_ptr<Session> session;
};

/// Lets pending work end, and its callbacks run, while the interpreter is still whole.
void close_all() {
  while (!sessions.empty()) {
    const std::shared_ptr<Session> session = sessions.back().lock();
    sessions.pop_back();
    if (session) attempt([&] { session->close(); });
  }
  leave();
  collect();
}

void open_runtime(PyRuntime* self, const std::vector<std::string>& devices, nb::handle limits,
                  const std::optional<std::filesystem::path>& cache_dir, bool log_compiles,
                  nb::handle alignment, const std::string& name, const std::string& listen,
                  const std::string& secret, nb::handle tls, nb::handle peer_timeout) {
  RuntimeOptions options{.devices = devices,
                         .limits = limits_from(limits),
                         .log_compiles = log_compiles,
                         .alignment = alignment_from(alignment),
                         .name = name,
                         .listen = listen,
                         .secret = secret,
                         .tls = tls_from(tls)};
  if (cache_dir) options.cache_dir = cache_dir->string();
  if (!peer_timeout.is_none()) options.peer_timeout = timeout_from(peer_timeout);
  if (std::any_of(devices.begin(), devices.end(), [](const auto& one) { return one != "host"; }))
    call_package("peerlane._toolkit", "offer_wheels");
  new (self) PyRuntime(unlocked([&] { return Runtime(options); }), name, false);
}

PyRuntime connect_to(const std::string& url, const std::string& secret, nb::handle tls,
                     nb::handle timeout, const std::string& name) {
  ConnectOptions options{.secret = secret, .tls = tls_from(tls), .name = name};
  if (!timeout.is_none()) options.timeout = timeout_from(timeout);
  auto connected = in_background([url, options] { return peerlane::connect(url, options); });
  wait_for_background(connected);
  return {connected.get(), url, true};
}

std::string runtime_repr(const PyRuntime& self) {
  const Session& session = *self.session;
  std::vector<std::string_view> names;
  names.reserve(session.places.size());
  for (const Place& place : session.places) names.emplace_back(place.name);
  return fmt::format("<peerlane.Runtime {}with {}{}>",
                     session.label.empty() ? "" : quote(session.label) + " ",
                     fmt::join(names, ", "), session.closed ? "; closed" : "");
}

PyBuffer open_kept(const PyRuntime& self, const std::string& name) {
  const Buffer buffer = unlocked([&] { return self->open(name); });
  return {self.place(buffer.device().index()), buffer};
}

void keep_buffer(const PyRuntime& self, const std::string& name, const PyBuffer& buffer) {
  check_writable(buffer.read_only);  // Whoever opens it may write.
  unlocked([&] { self->keep(name, buffer.buffer); });
}

PyTransfer copy_buffer(const PyRuntime& self, const PyBuffer& from, const PyBuffer& to,
                       nb::handle stream, nb::handle timeout, nb::handle route) {
  check_writable(to.read_only);
  Ordering ordering(stream, from.place->is_host ? *to.place : *from.place);
  const TransferOptions options = transfer_options(ordering, {}, timeout, route);
  // A default stream of the source's GPU is none of the destination's, so there `wait()` blocks.
  if (!from.place->is_host && from.place->ordinal != to.place->ordinal &&
      address_of(options.stream.handle()) >= detail::own_per_thread_stream)
    ordering = {};
  return submit<PyTransfer>(to.place, ordering,
                            [&] { return self->copy(from.buffer, to.buffer, options); });
}

MessageOptions message_options(std::string peer, nb::handle timeout) {
  MessageOptions options{.peer = std::move(peer)};
  if (!timeout.is_none()) options.timeout = timeout_from(timeout);
  return options;
}

PyFuture send_message(const PyRuntime& self, std::uint64_t id, nb::handle data, std::string peer,
                      nb::handle timeout) {
  const HostBytes message(data, Use::read);
  const MessageOptions options = message_options(std::move(peer), timeout);
  return {self.place(0), unlocked([&] { return self->send_message(id, message.bytes, options); })};
}

PyFuture receive_message(const PyRuntime& self, std::uint64_t id, std::string peer,
                         nb::handle timeout) {
  const MessageOptions options = message_options(std::move(peer), timeout);
  return {self.place(0), unlocked([&] { return self->receive_message(id, options); })};
}

}  // namespace

void bind_runtime(nb::module_& module) {
  using Text = const std::string&;
  const auto timeout = "timeout"_a = nb::none();
  const auto peer = "peer"_a = "";
  const nb::call_guard<Unlocked> without_gil;
  nb::class_<PyRuntime>(module, "Runtime", nb::is_final())
      .def("__init__", open_runtime, "devices"_a, nb::kw_only(), "limits"_a = nb::none(),
           "cache_dir"_a = nb::none(), "log_compiles"_a = false, "alignment"_a = nb::none(),
           "name"_a = "", "listen"_a = "", "secret"_a = "", "tls"_a = nb::none(),
           "peer_timeout"_a = nb::none())
      .def("device_count", [](const PyRuntime& self) { return self->device_count(); })
      .def(
          "device",
          [](const PyRuntime& self, std::size_t index) {
            return PyDevice{self.place(self->device(index).index())};
          },
          "index"_a)
      .def("copy", copy_buffer, "source"_a, "to"_a, nb::kw_only(), "stream"_a = nb::none(), timeout,
           "route"_a = nb::none())
      .def(
          "route",
          [](const PyRuntime& self, const PyDevice& from, const PyDevice& to) {
            return record(
                unlocked([&] { return self->route(from.place->device, to.place->device); }));
          },
          "source"_a, "to"_a)
      .def(
          "address", [](const PyRuntime& self) { return self->address(); }, without_gil)
      .def(
          "add_peer",
          [](const PyRuntime& self, Text name, Text address) { self->add_peer(name, address); },
          "name"_a, "address"_a = "", without_gil)
      .def(
          "remove_peer", [](const PyRuntime& self, Text name) { self->remove_peer(name); },
          "name"_a, without_gil)
      .def("send_message", send_message, "id"_a, "data"_a, nb::kw_only(), peer, timeout)
      .def("receive_message", receive_message, "id"_a, nb::kw_only(), peer, timeout)
      .def("pending",
           [](const PyRuntime& self) { return records(unlocked([&] { return self->pending(); })); })
      .def(
          "forget", [](const PyRuntime& self, std::uint64_t id, Text of) { self->forget(id, of); },
          "id"_a, peer, without_gil)
      .def("stats",
           [](const PyRuntime& self) { return record(unlocked([&] { return self->stats(); })); })
      .def("keep", keep_buffer, "name"_a, "buffer"_a)
      .def("open", open_kept, "name"_a)
      .def(
          "drop", [](const PyRuntime& self, Text name) { self->drop(name); }, "name"_a, without_gil)
      .def("close", [](const PyRuntime& self) { self.session->close(); })
      .def("__repr__", runtime_repr)
      .def("__enter__", [](nb::object self) { return self; })
      .def("__exit__", [](const PyRuntime& self, const nb::args&) { self.session->close(); });
  module.def("connect", connect_to, "url"_a, nb::kw_only(), "secret"_a = "", "tls"_a = nb::none(),
             timeout, "name"_a = "");
  module.def("devices", [] { return records(unlocked(devices)); });
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(close_all));
}

}  // namespace peerlane::python
