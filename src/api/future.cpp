#include <peerlane/future.hpp>

#include <algorithm>

#include "api/handles.hpp"
#include "base/completion.hpp"

namespace peerlane::detail {

Ticket::Ticket(const Ticket& other) noexcept
    : service_(other.service_), completion_(other.completion_) {
  if (completion_ != nullptr) completion_->retain();
}

Ticket::~Ticket() {
  if (completion_ != nullptr && !service_->forked() && completion_->release()) {
    service_->dispose(completion_);
  }
}

Completion& Ticket::checked() const {
  if (!service_)
    raise(Errc::invalid_argument,
          "the Future is empty: default-constructed, moved from, or that of a recorded call; wait "
          "for the plan's run() instead");
  usable(service_, "Future");
  return *completion_;
}

void Ticket::get() const {
  checked().wait();
  completion_->rethrow();
}

void Ticket::get(Bytes& result) const {
  get();
  result = std::move(completion_->bytes().front());
}

void Ticket::get(std::vector<Bytes>& result) const {
  get();
  result = completion_->bytes();
}

void Ticket::get(Message& result) const {
  get();
  result = completion_->message();
}

void Ticket::get(Remote& result) const {
  get();
  const std::shared_ptr<const Exposed> exposed = completion_->exposed();
  result = Handles::remote(service_, {exposed, {{0, exposed->size}}});
}

void Ticket::get(Report& result) const {
  get();
  result = completion_->report();
}

void Ticket::get(std::chrono::nanoseconds& result) const {
  get();
  result = completion_->device_time();
}

bool Ticket::wait_for(std::chrono::nanoseconds limit) const {
  // Reading the clock takes longer than the rest, and holds up the loads of a loop over futures.
  return checked().settled() || completion_->wait(after(Clock::now(), std::max(limit, {})));
}

void Ticket::on_ready(std::function<void()> callback) const {
  checked().on_ready(std::move(callback));
}

void Ticket::wait_on(Stream stream) const {
  Completion& completion = checked();
  if (!stream)
    raise(Errc::invalid_argument, "wait_on: no stream was given; pass one, or call get()");
  service_->wait_on(completion, stream, never);
}

void Ticket::enqueue_wait(Stream stream) const { Handles::enqueue_wait(*this, stream, never, {}); }

bool Handles::enqueue_wait(const Ticket& ticket, Stream stream, Time deadline,
                           const std::function<void(const Failure&)>& before_release) {
  Completion& completion = ticket.checked();
  return named("enqueue_wait", [&] {
    if (!stream) raise(Errc::invalid_argument, "no stream was given; pass one, or call get()");
    return ticket.service_->enqueue_wait(completion, stream, deadline, before_release);
  });
}

bool Ticket::cancel() const {
  Completion& completion = checked();
  return service_->cancel(completion);
}

}  // namespace peerlane::detail
