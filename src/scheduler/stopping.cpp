// How a half is stopped from outside: by its deadline, a cancel, or the end of its owner.
#include "scheduler/pending.hpp"
#include "scheduler/scheduler.hpp"
#include "transfer/peer/peers.hpp"

namespace peerlane::scheduler {
namespace {

Failure expiry_of(TransferOperation& half, transfer::Peers& peers, std::string_view wait) {
  if (half.is_remote) {
    const transfer::PeerTransfer& peer_transfer = *half.remote()->peer_transfer;
    if (peer_transfer.closing) return peer_transfer.closing;
    if (Failure loss = peers.loss_behind(peer_transfer, half.deadline - half.posted)) return loss;
  }
  return make_failure(Errc::timeout, "timed out: {}; post what it waits for, or raise `.timeout`",
                      wait);
}

}  // namespace

// A peer may have been told that the bytes are in place, and then the half must not fail here.
bool Scheduler::stop(TransferOperation& half, const Failure& cause) {
  if (half.failure) return false;
  if (half.is_remote ? !peers_.abort(*half.remote()->peer_transfer, cause)
                     : half.stage_reached != Stage::held)
    return false;
  graph_.fail(half, cause);
  return true;
}

void Scheduler::watch_deadlines() {
  Time quiet_until;  // One warning speaks for all that fall due within a second.
  while (true) {
    alarm_bell_.answer();
    Time next_look;
    {
      Section section(*this);
      if (!watching_) return;
      const Time now = Clock::now();
      for (auto due = coordinator_.alarms().pop(now); due.half != nullptr;
           due = coordinator_.alarms().pop(now)) {
        auto& half = static_cast<TransferOperation&>(*due.half);
        if (!due.expired && now < quiet_until) continue;
        const std::string text = fmt::format(
            "{} has waited {:.3g} s for {}", full_name(half),
            seconds((due.expired ? half.deadline : now) - half.posted), waits_for(half, peers_));
        if (due.expired) {
          stop(half, expiry_of(half, peers_, text));
        } else {
          section.extras().warnings.push_back(fmt::format(
              "{}; pending() lists all {} unfinished operations", text, stats_.pending));
          quiet_until = now + std::chrono::seconds(1);
        }
      }
      next_look = next_look_ = coordinator_.alarms().next();
    }
    alarm_bell_.sleep(next_look);
  }
}

void Scheduler::stop_watching() {
  if (!watchdog_.joinable()) return;
  {
    const Section section(*this);
    watching_ = false;
  }
  alarm_bell_.ring();
  watchdog_.join();
}

bool Scheduler::cancel(TransferOperation& half) {
  {
    const Section section(*this);
    if (!stop(half,
              make_failure(Errc::cancelled, "{} was cancelled; post both halves again to retry",
                           full_name(half))))
      return false;
  }
  // The application may now refill its own memory, so no chunk may still be landing there.
  if (half.own_mark) half.wait();
  half.end_own_mark();
  return true;
}

void Scheduler::wind_up(TransferOperation& half, const Failure& cause) {
  if (!half.is_remote) return void(half.is_linked() && stop(half, cause));
  if (half.failure || half.settled()) return;
  const std::optional<Time> deadline = peers_.wind_up(*half.remote()->peer_transfer, cause);
  if (!deadline) return void(stop(half, cause));
  coordinator_.alarms().clear(half);
  half.deadline = std::min(half.deadline, *deadline);
  arm(half);
}

void Scheduler::abandon(TransferOperation& half, const Failure& cause, bool even_paired) {
  const Section section(*this);
  even_paired ? void(stop(half, cause)) : wind_up(half, cause);
}

void Scheduler::stop_all_unpaired() {
  const Failure cause = make_failure(Errc::shutting_down,
                                     "the runtime was closed before its partner had come, or its "
                                     "peer had finished; wait for it first");
  for (Journal* journal : journals()) {
    for (Operation& operation : journal->unsettled()) {
      if (operation.is_remote || operation.half() != nullptr)
        wind_up(static_cast<TransferOperation&>(operation), cause);
    }
  }
}

}  // namespace peerlane::scheduler
