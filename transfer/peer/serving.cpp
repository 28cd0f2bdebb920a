#include "transfer/peer/serving.hpp"

#include "transfer/peer/layout.hpp"
#include "transfer/peer/session.hpp"
#include "views/views.hpp"

namespace peerlane::transfer {

template <class Step>
void Serving::or_refuse(std::uint64_t number, Step step) {
  if (const Failure refusal = attempt(step))
    session_.send_failure({.type = Frame::Type::found, .serial = number}, refusal);
}

void Serving::check_room() const {
  if (half_count_ + waiting_.size() < session_.limits().pending_operations) return;
  raise(Errc::resource_limit,
        "{} accesses and look-ups of this peer are under way, which is the owner's "
        "limits.pending_operations; wait for earlier ones, or raise that",
        half_count_ + waiting_.size());
}

void Serving::take_look_up(const Frame& frame, std::string_view name) {
  if (const auto given_up = awaited_.extract(frame.serial))
    waiting_.erase({given_up.mapped(), frame.serial});
  if (name.empty()) return;
  or_refuse(frame.serial,
            [&] { answer(frame.serial, session_.exposures->find(name, session_.carrier)); });
}

void Serving::answer(std::uint64_t number, const Exposures::Found& found) {
  const Exposure& exposure = *found.exposure;
  if (!found.is_open) {
    check_room();
    awaited_[number] = exposure.id;
    return void(waiting_.emplace(exposure.id, number));
  }
  if (on_use) on_use(found.exposure);
  session_.send_frame({.type = Frame::Type::found,
                       .writable = exposure.writable,
                       .serial = number,
                       .first = exposure.id,
                       .second = exposure.view.size()},
                      exposure.manifest.encoded());
}

void Serving::answer_waiting(std::uint64_t id) {
  std::vector<std::uint64_t> numbers;
  for (auto at = waiting_.lower_bound({id, 0}); at != waiting_.end() && at->first == id;
       at = waiting_.erase(at))
    awaited_.erase(numbers.emplace_back(at->second));
  for (const std::uint64_t number : numbers)
    or_refuse(number, [&] { answer(number, session_.exposures->find(id, session_.carrier)); });
}

PeerTransferPtr Serving::serve(Side side, const Frame& frame, std::string_view body) {
  check_room();
  ExposurePtr exposure = session_.exposures->find_open(frame.first, session_.carrier);
  if (const Failure refusal = exposure->refusal(frame.second, side == Side::receive))
    raise(refusal);
  auto half = std::make_shared<PeerTransfer>();
  half->view =
      placed_in(exposure->view, decode_view(body, frame.second), session_.limits().view_pieces);
  half->side = side;
  half->id = frame.serial;
  half->device_index = exposure->device_index;
  half->reach = exposure->reach;
  half->server = exposure->server;
  half->region = exposure->region;
  half->posted = coarse_now();
  half->is_served = true;
  half->is_in_call = false;
  if (on_use) on_use(exposure);
  halves_[exposure->id].insert(half.get());
  ++half_count_;
  half->exposure = std::move(exposure);
  session_.open(half);
  return half;
}

void Serving::take_get(const Frame& frame, std::string_view body) {
  or_refuse(frame.serial, [&] {
    const PeerTransferPtr send = serve(Side::send, frame, body);
    session_.sends.offer_one_sided(
        *send, {.type = Frame::Type::got, .first = frame.serial, .second = send->view.size()}, {});
  });
}

PeerTransferPtr Serving::take_put(const Frame& frame, std::string_view body) {
  PeerTransferPtr receive = serve(Side::receive, frame, body);
  session_.ready(*receive);
  return receive;
}

void Serving::withdraw(std::uint64_t id) {
  answer_waiting(id);
  const auto found = halves_.find(id);
  if (found == halves_.end()) return;
  const Failure cause = withdrawn_failure();
  for (PeerTransfer* half : std::vector(found->second.begin(), found->second.end()))
    session_.abort(*half, cause);
}

void Serving::forget(PeerTransfer& half) {
  const auto found = halves_.find(half.exposure->id);
  found->second.erase(&half);
  if (found->second.empty()) halves_.erase(found);
  --half_count_;
}

}  // namespace peerlane::transfer
