#include "transfer/peers/ucx_link.hpp"

#include <cstring>

#include "base/environment.hpp"
#include "base/log.hpp"

namespace peerlane::transfer {

void UcxLink::choose(const ExchangePtr& receive) {
  if (works_)
    return session_.go(*receive, !*works_            ? Why::ucx_failed
                                 : receive->insisted ? Why::asked_for_ucx
                                                     : Why::rdma);
  waiting_.push_back(receive);
  session_.say({.type = Frame::Type::paired, .serial = receive->serial});
  open();
}

void UcxLink::open() {
  if (std::exchange(was_opened_, true)) return;
  const auto opened = std::make_shared<net::Fabric::Opened>();
  const net::Done announce = [this, opened](const Failure& failure) {
    if (failure) {
      session_.say_failure({.type = Frame::Type::ucx_address}, failure);
      return conclude(failure);
    }
    own_ = *opened;
    session_.say({.type = Frame::Type::ucx_address}, own_->address);
    probe();
  };
  if (const Failure failure = attempt([&] {
        if (!hub_.fabric)
          hub_.fabric = net::Fabric::start([&context = hub_.context] { context.adopt_thread(); });
        port_ = hub_.fabric->open(opened, carrier_.guarded(announce));
      }))
    return announce(failure);

  deadline_ = std::make_shared<net::Done>(carrier_.guarded([this](const Failure&) {
    conclude(make_failure(Errc::timeout, "no probe came within {:.3g} s; check UCX_NET_DEVICES",
                          seconds(patience_)));
  }));
  hub_.network->after(patience_, [weak = std::weak_ptr(deadline_)] {
    if (const auto expire = weak.lock()) (*expire)({});
  });
}

void UcxLink::take_address(const Frame& frame, std::string_view body) {
  require_frame(!other_ && !body.empty(), "a UCX address out of turn");
  if (frame.error != 0)
    return conclude(make_failure(Errc::unavailable, "on its side: {}", quote(body, 1000)));
  other_ = body;
  own_ ? probe() : open();
}

void UcxLink::probe() {
  if (!is_connected()) return;
  port_->connect(*other_);
  const auto words = std::make_shared<std::array<std::uint64_t, 2>>(std::array{token_, ~token_});
  const auto word = [&](std::size_t index) {
    return net::Fabric::Bytes{{words, reinterpret_cast<std::byte*>(&(*words)[index])}, 8};
  };
  receive(0, word(1), carrier_.guarded([this, words](const Failure& failure) {
    conclude(failure || (*words)[1] == token_
                 ? failure
                 : make_failure(Errc::unavailable, "a probe arrived with wrong bytes"));
  }));
  send(0, word(0), carrier_.guarded([this](const Failure& failure) {
    if (failure) conclude(failure);
  }));
}

void UcxLink::conclude(const Failure& failure) {
  if (works_) return;
  works_ = !failure;
  if (failure)
    log::warning(
        fmt::format("UCX does not work with {}: {}", quote(session_.peer()), failure->what()));
  for (const ExchangePtr& receive : std::exchange(waiting_, {})) {
    if (receive->session != nullptr) choose(receive);
  }
}

// Without RDMA, UCX would take GPU memory through the host itself, and slowly.
bool UcxLink::stages_on_device(const Exchange& half) const {
  static const std::string wanted = environment("PEERLANE_UCX_STAGING");
  static const bool pays = wanted.empty() ? net::Fabric::has_rdma_device() : wanted == "device";
  return pays && own_->takes_gpu_memory && half.reach != backend::Reach::host &&
         &half.endpoint->context() == &hub_.context && !hub_.context.is_host();
}

void UcxLink::send(std::uint64_t number, net::Fabric::Bytes bytes, net::Done done) {
  port_->send(token_ + number, std::move(bytes), std::move(done));
}

void UcxLink::receive(std::uint64_t number, net::Fabric::Bytes bytes, net::Done done) {
  port_->receive(token_ + number, std::move(bytes), std::move(done));
}

void UcxLink::close() {
  port_.reset();
  waiting_.clear();
  deadline_.reset();
}

}  // namespace peerlane::transfer
