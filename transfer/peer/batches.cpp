#include "transfer/peer/batches.hpp"

#include "net/crypto.hpp"
#include "transfer/peer/session.hpp"

namespace peerlane::transfer {
namespace {

using State = Agreement::State;

/// Of the peer's that wait at once. A further one is refused.
constexpr std::size_t max_proposals = 256;

std::string digest_of(std::span<const std::uint64_t> ids, std::string_view shape) {
  return net::prove(
      std::to_string(ids.size()),
      std::string(reinterpret_cast<const char*>(ids.data()), ids.size_bytes()).append(shape));
}

}  // namespace

Batch::Batch(std::vector<std::uint64_t> all, std::string_view shape)
    : ids(std::move(all)), digest(digest_of(ids, shape)) {}

void Batches::advance(Agreement& agreement, Patience patience) {
  const bool sends = agreement.side == Side::send;
  if (agreement.state == State::awaiting)
    return sends ? conclude(agreement, patience) : await_verdict(agreement, patience);
  agreement.incarnation = session_.incarnation();
  if (session_.state() != Session::State::connected || patience == Patience::gone) {
    agreement.state = State::refused;
  } else {
    sends ? propose(agreement) : accept(agreement, patience);
  }
}

void Batches::propose(Agreement& agreement) {
  proposed_[agreement.id] = false;
  session_.send_frame(
      {.type = Frame::Type::batch, .first = agreement.id, .second = agreement.batch->ids.front()},
      agreement.batch->digest);
  agreement.state = State::awaiting;
}

void Batches::conclude(Agreement& agreement, Patience patience) {
  const auto found = proposed_.find(agreement.id);
  if (found != proposed_.end() && !found->second && patience == Patience::fresh) return;
  agreement.state = State::refused;
  if (found == proposed_.end()) return;
  if (found->second && patience != Patience::gone) {
    session_.sends.confirm_batch(agreement.id);
    agreement.state = State::agreed;
  } else {
    session_.send_frame({.type = Frame::Type::batch_verdict, .first = agreement.id});
  }
  proposed_.erase(found);
}

// A proposal comes after the sender's earlier offers. So if no id has a line, the receives of this
// call are the very ones that its sends would meet.
void Batches::accept(Agreement& agreement, Patience patience) {
  const Batch& batch = *agreement.batch;
  const auto is_level = [&](std::uint64_t id) { return session_.receives.is_level(id); };
  const auto found = std::ranges::find(proposals_, batch.ids.front(), &Proposal::first);
  if (found == proposals_.end()) {
    if (patience != Patience::fresh || !is_level(batch.ids.front()))
      agreement.state = State::refused;
    return;
  }
  agreement.id = found->id;
  const bool accepts = found->digest == batch.digest && std::ranges::all_of(batch.ids, is_level) &&
                       accepted_.try_emplace(agreement.id, Accepted{agreement.batch}).second;
  proposals_.erase(found);
  answer(agreement.id, accepts);
  agreement.state = accepts ? State::awaiting : State::refused;
}

void Batches::await_verdict(Agreement& agreement, Patience patience) {
  const auto found = accepted_.find(agreement.id);
  if (found != accepted_.end() && found->second.is_confirmed) {
    accepted_.erase(found);
    agreement.state = State::agreed;
  } else if (found == accepted_.end() ||
             (found->second.is_given_up |= patience == Patience::gone)) {
    agreement.state = State::refused;
  }
}

void Batches::answer(std::uint64_t id, bool accepts) {
  session_.send_frame(
      {.type = Frame::Type::batch_answer, .kind = static_cast<std::uint8_t>(accepts), .first = id});
}

void Batches::refuse_proposals(std::uint64_t first) {
  std::erase_if(proposals_, [&](const Proposal& each) {
    if (each.first == first) answer(each.id, false);
    return each.first == first;
  });
}

void Batches::disconnect() {
  proposed_.clear();
  proposals_.clear();
  for (auto& [id, accepted] : accepted_) accepted.is_given_up = !accepted.is_confirmed;
}

void Batches::drop_unconfirmed() {
  erase_if(accepted_, [](const auto& each) { return !each.second.is_confirmed; });
}

void Batches::take_proposal(const Frame& frame, std::string_view digest) {
  if (proposals_.size() >= max_proposals || session_.receives.is_ahead(frame.second))
    return answer(frame.first, false);
  proposals_.push_back({frame.first, frame.second, std::string(digest)});
}

void Batches::take_answer(const Frame& frame) {
  const auto found = proposed_.find(frame.first);  // Its verdict may have crossed this.
  if (found == proposed_.end()) return;
  frame.kind != 0 ? void(found->second = true) : void(proposed_.erase(found));
}

void Batches::take_verdict(const Frame& frame) {
  const auto found = accepted_.find(frame.first);
  if (frame.serial == 0) {
    std::erase_if(proposals_, [&](const Proposal& each) { return each.id == frame.first; });
    if (found != accepted_.end() && !found->second.is_confirmed) accepted_.erase(found);
    return;
  }
  require_frame(found != accepted_.end(), "a batch that was not accepted");
  if (found->second.is_confirmed = !found->second.is_given_up; found->second.is_confirmed) return;
  const Failure cause = make_failure(
      Errc::peer_lost, "the link with {} failed while the two agreed on a batch; post both again",
      quote(session_.peer()));
  const std::shared_ptr<const Batch> batch = std::move(found->second.batch);
  accepted_.erase(found);
  for (const std::uint64_t id : batch->ids)
    session_.receives.take_failed_turn(Side::send, id, cause);
  session_.receives.take_failed_turn(Side::receive, frame.first, cause);
}

}  // namespace peerlane::transfer
