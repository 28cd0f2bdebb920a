// The part of `Transfers` that ends halves early: at a deadline, a cancel, or the end of their
// owner.
#include "runtime/pending.hpp"
#include "runtime/transfers.hpp"

namespace peerlane::runtime {
namespace {

using scheduler::Stage;

Failure expiry_of(TransferOperation& half, std::string_view wait) {
  if (const PeerOperation* const remote = PeerOperation::of(half);
      remote != nullptr && remote->peer) {
    const transfer::PeerTransfer& peer_transfer = *remote->peer_transfer;
    if (peer_transfer.closing) return peer_transfer.closing;
    if (Failure loss = remote->peer->loss_behind(half.deadline - half.posted)) return loss;
  }
  return make_failure(Errc::timeout, "timed out: {}; post what it waits for, or raise `.timeout`",
                      wait);
}

}  // namespace

// A peer may have been told that the bytes are in place, and then the half must not fail here.
bool Transfers::stop(Section& section, TransferOperation& half, const Failure& cause) {
  if (half.failure) return false;
  const PeerOperation* const remote = PeerOperation::of(half);
  if (remote != nullptr ? !abort_at_peer(section, *remote, cause)
                        : half.stage_reached != Stage::held)
    return false;
  section.graph().fail(half, cause);
  return true;
}

Time Transfers::look_at_deadlines() {
  Section section(scheduler_);
  transfer::Deadlines& deadlines = coordinator_.deadlines();
  const Time now = Clock::now();
  for (auto due = deadlines.pop(now); due.half != nullptr; due = deadlines.pop(now)) {
    auto& half = static_cast<TransferOperation&>(*due.half);
    // A server may well wait long for its next request.
    const PeerOperation* const remote = PeerOperation::of(half);
    if (!due.expired && (now < quiet_until_ || (remote != nullptr && remote->is_from_any)))
      continue;
    const std::string text =
        fmt::format("{} has waited {:.3g} s for {}", half.full_name(),
                    seconds((due.expired ? half.deadline : now) - half.posted), waits_for(half));
    if (due.expired) {
      const Failure expiry = expiry_of(half, text);
      if (stop(section, half, expiry) || half.is_external || !half.is_parked_on) continue;
      section.graph().fail(half, expiry);
      section.defer([this, &half] {
        Section again(scheduler_);
        half.release_streams();
        again.release(half);
      });
      half.retain();
    } else {
      section.warn(
          fmt::format("{}; pending() lists all {} unfinished operations", text, section.pending()));
      quiet_until_ = now + std::chrono::seconds(1);
    }
  }
  return deadlines.next_look();
}

bool Transfers::cancel(TransferOperation& half) {
  {
    Section section(scheduler_);
    if (!stop(section, half,
              make_failure(Errc::cancelled, "{} was cancelled; post both halves again to retry",
                           half.full_name())))
      return false;
  }
  // The application may now refill its own memory, so no chunk may still be landing there.
  if (half.own_mark) half.wait();
  half.end_own_mark();
  return true;
}

void Transfers::wind_up(Section& section, TransferOperation& half, const Failure& cause) {
  const PeerOperation* const remote = PeerOperation::of(half);
  if (remote == nullptr) return void(half.is_linked() && stop(section, half, cause));
  if (remote->is_from_any) return void(stop(section, half, cause));
  if (half.failure || !remote->peer) return;
  const std::optional<Time> deadline = remote->peer->wind_up(*remote->peer_transfer, cause);
  if (!deadline) return void(stop(section, half, cause));
  flush_later(section, remote->peer);
  shorten_deadline(half, *deadline);
}

void Transfers::shorten_deadline(TransferOperation& half, Time deadline) {
  half.deadline = std::min(half.deadline, deadline);
  if (half.alarm_hook.is_linked() && half.alarm <= half.deadline) return;
  coordinator_.deadlines().clear(half);
  coordinator_.deadlines().set(half);
}

void Transfers::expire_in(TransferOperation& half, std::chrono::nanoseconds span) {
  if (half.settled()) return;
  const Section section(scheduler_);
  if (half.settled() || half.failure) return;
  const PeerOperation* const remote = PeerOperation::of(half);
  if (remote != nullptr ? remote->peer != nullptr : half.stage_reached == Stage::held)
    shorten_deadline(half, after(Clock::now(), span));
}

void Transfers::abandon_ids(IdRange ids, std::string_view peer, const Failure& cause,
                            bool even_paired) {
  std::vector<TransferOperation*> halves;
  {
    Section section(scheduler_);
    for (scheduler::Journal* journal : section.journals()) {
      for (Operation& operation : journal->unsettled()) {
        TransferOperation* const half = TransferOperation::of(operation);
        if (half == nullptr || half->of_copy || half->id < ids.begin || half->id >= ids.end)
          continue;
        const PeerOperation* const remote = PeerOperation::of(operation);
        if (remote != nullptr && remote->peer_transfer->access) continue;
        if (!peer.empty() && (remote == nullptr || remote->peer_transfer->peer != peer)) continue;
        if (!even_paired) {
          wind_up(section, *half, cause);
        } else if (stop(section, *half, cause)) {
          halves.emplace_back(half)->retain();
        }
      }
    }
  }
  for (TransferOperation* half : halves) {
    half->wait();
    Section(scheduler_).release(*half);
  }
}

void Transfers::abandon(TransferOperation& half, const Failure& cause, bool even_paired) {
  Section section(scheduler_);
  even_paired ? void(stop(section, half, cause)) : wind_up(section, half, cause);
}

void Transfers::close() {
  const Failure cause = make_failure(Errc::shutting_down,
                                     "the runtime was closed before its partner had come, or its "
                                     "peer had finished; wait for it first");
  {
    Section section(scheduler_);
    section.admission().close();
    for (scheduler::Journal* journal : section.journals()) {
      for (Operation& operation : journal->unsettled()) {
        if (TransferOperation* const half = TransferOperation::of(operation))
          wind_up(section, *half, cause);
      }
    }
  }
  scheduler_.wait_for_all();
  coordinator_.deadlines().stop();
}

}  // namespace peerlane::runtime
