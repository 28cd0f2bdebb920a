#include "python/native/message.hpp"

#include <algorithm>

#include "python/native/records.hpp"

namespace peerlane::python {
namespace {

/// All that exist, in the order of their last post. The GIL guards it.
std::list<PyMessage*>& all_messages() {
  static auto& all = *new std::list<PyMessage*>;
  return all;
}

bool is_in_event_loop() {
  return PyDict_GetItemString(PyImport_GetModuleDict(), "asyncio") != nullptr &&
         call_package("peerlane._asyncio", "is_running").is(Py_True);
}

Message message_of(const detail::Ticket& ticket) {
  Message message;
  ticket.get(message);
  return message;
}

}  // namespace

PyMessage::PyMessage(PlacePtr place, const Runtime& runtime, std::uint64_t id,
                     MessageOptions options)
    : PyFuture(std::move(place),
               unlocked([&] { return Future<Bytes>(runtime.receive_message(id, options)); })),
      runtime_(runtime),
      id_(id),
      options_(std::move(options)),
      deadline_(after(Clock::now(), options_.timeout)),
      is_of_event_loop_(is_in_event_loop()),
      position_(all_messages().insert(all_messages().end(), this)) {}

PyMessage::~PyMessage() {
  if (is_of_event_loop_ && !is_leaving()) attempt([this] { withdraw(); });
  all_messages().erase(position_);
}

// It keeps the GIL, so that no other thread finds it half posted.
void PyMessage::post_again() {
  if (is_posted_) return;
  MessageOptions options = options_;
  if (deadline_ != never) {
    const Timeout left = std::max(deadline_ - Clock::now(), Clock::duration::zero());
    options.timeout = options_.timeout.awaits_lost_peer() ? left : Timeout::unless_lost(left);
  }
  if (CallStack::is_wanted()) note_call_stack();
  future() = Future<Bytes>(runtime_.receive_message(id_, options));
  is_posted_ = true;
  all_messages().splice(all_messages().end(), all_messages(), position_);
}

PyMessage& PyMessage::claim() {
  post_again();
  is_claimed_ = true;
  return *this;
}

nb::object PyMessage::result() {
  claim();
  if (options_.peer != any_peer) return get();
  settle();
  const Message message = message_of(ticket());
  return make_record(
      record_class<Message>(),
      nb::make_tuple(memoryview_of(message), text_from(message.peer), message.incarnation));
}

bool PyMessage::poll(Timeout limit) {
  post_again();
  ++pollers_;
  const std::unique_ptr<unsigned, void (*)(unsigned*)> counted(&pollers_,
                                                               [](unsigned* count) { --*count; });
  const bool settled = wait_for(limit);
  is_claimed_ |= settled;
  return settled;
}

void PyMessage::add_waiter() {
  post_again();
  ++waiters_;
}

void PyMessage::remove_waiter() {
  if (--waiters_ == 0 && pollers_ == 0) withdraw();
}

bool PyMessage::has_message() const {
  return is_posted_ && completion().settled() && !completion().failure;
}

Future<Bytes> PyMessage::pass_on(Future<Bytes> message) {
  std::for_each(std::next(position_), all_messages().end(), [&](PyMessage* later) {
    if (&later->runtime_ == &runtime_ && later->id_ == id_ &&
        later->options_.peer == options_.peer && !later->is_claimed_ && later->has_message() &&
        later->pollers_ == 0)
      std::swap(message, std::get<Future<Bytes>>(later->future()));
  });
  return message;
}

void PyMessage::withdraw() {
  if (!is_posted_ || is_claimed_) return;
  const Future<Bytes> receive = std::get<Future<Bytes>>(future());
  is_posted_ = false;
  // If the cancel comes too late, the outcome is already on its way.
  const Failure failure = unlocked([&] {
    std::ignore = detail::Handles::ticket(receive).cancel();
    return attempt([&] { receive.get(); });
  });
  if (failure) return;
  const Message message = message_of(detail::Handles::ticket(pass_on(receive)));
  // This fails only if the queue has gone, with the peer or the runtime.
  unlocked([&] {
    attempt([&] { detail::Handles::service(runtime_).put_back(id_, message, nullptr); });
  });
}

void bind_message(nb::module_& module) {
  nb::class_<PyMessage, PyFuture>(module, "_Message", nb::is_final())
      .def("get", &PyMessage::result)
      .def("wait", [](PyMessage& self) { self.claim().wait(); })
      .def(
          "wait_on", [](PyMessage& self, nb::handle stream) { self.claim().wait_on(stream); },
          "stream"_a)
      .def(
          "wait_for",
          [](PyMessage& self, nb::handle limit) { return self.poll(timeout_from(limit)); },
          "timeout"_a)
      .def(
          "on_ready",
          [](nb::pointer_and_handle<PyMessage> self, const nb::callable& callback) {
            call_when_ready(self.p->claim(), self.h, callback);
          },
          "callback"_a)
      .def("_add_waiter", &PyMessage::add_waiter)
      .def("_remove_waiter", &PyMessage::remove_waiter)
      .def("__await__", [](nb::handle self) {
        return call_package("peerlane._asyncio", "message_of", self).attr("__await__")();
      });
}

}  // namespace peerlane::python
