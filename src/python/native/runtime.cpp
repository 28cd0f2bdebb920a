#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/unique_ptr.h>
#include <unistd.h>

#include <charconv>
#include <map>

#include "base/binding.hpp"
#include "python/native/array.hpp"
#include "python/native/message.hpp"
#include "python/native/ranks.hpp"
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
    retry_loans();
    unlocked([&] { runtime.close(); });
    for (const Place& place : places) place.unconfirmed.log_failure();
  }

  Runtime runtime;
  std::string label;  ///< Its name or its node's URL, if any.
  bool closed = false;
  std::vector<Place> places;
  std::map<std::string, Traits> kept;  ///< Of the kept buffers that have any, by name.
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
                  nb::handle secret, nb::handle tls, nb::handle peer_timeout) {
  RuntimeOptions options{.devices = devices,
                         .limits = limits_from(limits),
                         .log_compiles = log_compiles,
                         .alignment = alignment_from(alignment),
                         .name = name,
                         .listen = listen,
                         .secret = secret_from(secret),
                         .tls = tls_from(tls)};
  if (cache_dir) options.cache_dir = cache_dir->string();
  if (!peer_timeout.is_none()) options.peer_timeout = timeout_from(peer_timeout);
  if (std::any_of(devices.begin(), devices.end(), [](const auto& one) { return one != "host"; }))
    call_package("peerlane._toolkit", "offer_wheels");
  new (self) PyRuntime(unlocked([&] { return Runtime(options); }), name, false);
}

PyRuntime connect_to(const std::string& url, nb::handle secret, nb::handle tls, nb::handle timeout,
                     const std::string& name, const std::string& space) {
  ConnectOptions options{
      .secret = secret_from(secret), .tls = tls_from(tls), .name = name, .space = space};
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
  const auto known = self.session->kept.find(name);
  return {self.place(buffer.device().index()), buffer,
          known != self.session->kept.end() ? known->second : Traits{}};
}

void keep_buffer(const PyRuntime& self, const std::string& name, const PyBuffer& buffer) {
  check_writable(buffer.traits);  // Whoever opens it may write.
  unlocked([&] { self->keep(name, buffer.buffer); });
  if (buffer.traits.known_manifest() != nullptr || !buffer.traits.streams.empty())
    self.session->kept[name] = buffer.traits;
}

void drop_kept(const PyRuntime& self, const std::string& name) {
  self.session->kept.erase(name);
  unlocked([&] { self->drop(name); });
}

PyTransfer copy_buffer(const PyRuntime& self, const PyBuffer& from, const PyBuffer& to,
                       nb::handle stream, nb::handle timeout, nb::handle route) {
  const Place& source = *from.place;
  const Place& target = *to.place;
  if (&source != &target) begin_call(target);
  begin_call(source);
  check_writable(to.traits);
  const Place& gated = source.is_host ? target : source;
  const bool has_two_gpus = !source.is_host && !target.is_host && source.ordinal != target.ordinal;
  Ordering ordering(stream, gated);
  ordering.follow(from.traits, source);
  if (!has_two_gpus) ordering.follow(to.traits, target);
  const TransferOptions options = transfer_options(ordering, {}, timeout, route);
  if (has_two_gpus) {
    // `wait()` cannot name a default stream of the source's GPU, so it blocks if it may need one.
    const bool blocks =
        ordering.current() || address_of(options.stream.handle()) >= detail::own_per_thread_stream;
    ordering = Ordering(stream, gated);
    ordering.follow(to.traits, target);
    // The copy itself starts after just one stream.
    if (stream.is_none() && ordering.start())
      order_copy_after(to.buffer, target, target.ordinal, ordering.start());
    if (blocks) ordering = {};
  }
  return submit<PyTransfer>(to.place, ordering, [&] {
    return detail::Handles::copy(self.session->runtime, from.buffer, from.traits.known_manifest(),
                                 to.buffer, to.traits.known_manifest(), options);
  });
}

/// A call may have been waiting for the GIL while `cancel` held that.
struct PySubscription {
  void cancel() const {
    *is_cancelled = true;
    unlocked([&] { subscription.cancel(); });
  }

  Subscription subscription;
  std::shared_ptr<bool> is_cancelled;  ///< Guarded by the GIL.
};

PySubscription on_peer(const PyRuntime& self, const nb::callable& callback) {
  const auto is_cancelled = std::make_shared<bool>(false);
  const auto tell = [function = owner_of(callback), is_cancelled](const PeerInfo& peer) {
    with_gil([&] {
      if (!*is_cancelled) call_back(function, [&] { return nb::make_tuple(record(peer)); });
    });
  };
  return {unlocked([&] { return self->on_peer(tell); }), is_cancelled};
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

std::unique_ptr<PyMessage> receive_message(const PyRuntime& self, std::uint64_t id,
                                           std::string peer, nb::handle timeout) {
  return std::make_unique<PyMessage>(self.place(0), self.session->runtime, id,
                                     message_options(std::move(peer), timeout));
}

}  // namespace

std::shared_ptr<const Runtime> runtime_of(nb::handle runtime) {
  const std::shared_ptr<Session>& session = nb::cast<const PyRuntime&>(runtime).session;
  return {session, &session->runtime};
}

std::vector<PlacePtr> places_of(nb::handle runtime) {
  const auto& self = nb::cast<const PyRuntime&>(runtime);
  std::vector<PlacePtr> all;
  for (const Place& place : self.session->places) all.push_back(self.place(place.index));
  return all;
}

nb::handle bind_runtime(nb::module_& module) {
  using Text = const std::string&;
  const auto timeout = "timeout"_a = nb::none();
  const auto peer = "peer"_a = "";
  const nb::call_guard<Unlocked> without_gil;
  nb::class_<PyRuntime> runtime(module, "Runtime", nb::is_final());
  runtime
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
      .def("peers",
           [](const PyRuntime& self) { return records(unlocked([&] { return self->peers(); })); })
      .def("on_peer", on_peer, "callback"_a)
      .def("send_message", send_message, "id"_a, "data"_a, nb::kw_only(), peer, timeout)
      .def("receive_message", receive_message, "id"_a, nb::kw_only(), peer, timeout)
      .def("pending",
           [](const PyRuntime& self) { return records(unlocked([&] { return self->pending(); })); })
      .def(
          "forget", [](const PyRuntime& self, std::uint64_t id, Text of) { self->forget(id, of); },
          "id"_a, peer, without_gil)
      .def("stats",
           [](const PyRuntime& self) { return record(unlocked([&] { return self->stats(); })); })
      .def(
          "start_trace",
          [](const PyRuntime& self, const std::filesystem::path& path) {
            return std::filesystem::path(self->start_trace(path.native()));
          },
          "path"_a, without_gil)
      .def(
          "stop_trace", [](const PyRuntime& self) { self->stop_trace(); }, without_gil)
      .def("keep", keep_buffer, "name"_a, "buffer"_a)
      .def("open", open_kept, "name"_a)
      .def("drop", drop_kept, "name"_a)
      .def("close", [](const PyRuntime& self) { self.session->close(); })
      .def("__repr__", runtime_repr)
      .def("__enter__", [](nb::object self) { return self; })
      .def("__exit__", [](const PyRuntime& self, const nb::args&) { self.session->close(); });
  nb::class_<PySubscription>(module, "Subscription", nb::is_final())
      .def("cancel", &PySubscription::cancel);
  module.attr("_any_peer") = any_peer;
  nb::class_<UnlessLost>(module, "_UnlessLost", nb::is_final())
      .def("__init__", [](UnlessLost* self, nb::handle span) {
        new (self) UnlessLost{Timeout::unless_lost(timeout_from(span))};
      });
  module.def("connect", connect_to, "url"_a, nb::kw_only(), "secret"_a = "", "tls"_a = nb::none(),
             timeout, "name"_a = "", "space"_a = "");
  module.def("devices", [] { return records(unlocked(devices)); });
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(close_all));
  return runtime;
}

}  // namespace peerlane::python
