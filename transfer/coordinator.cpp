#include "transfer/coordinator.hpp"

namespace peerlane::transfer {

Failure check_pair(const Half& send, const Half& receive, bool overlap) {
  if (send.is_captured != receive.is_captured) {
    return make_failure(Errc::invalid_argument,
                        "the {} was captured into a CUDA graph, and the {} was not; capture both "
                        "or neither",
                        send.is_captured ? "send" : "receive",
                        send.is_captured ? "receive" : "send");
  }
  if (Failure refusal =
          check_fit(send.manifest, send.view.size(), receive.manifest, receive.view.size()))
    return refusal;
  if (overlap) {
    return make_failure(Errc::invalid_argument,
                        "the pair would wait for itself, in a cycle of the send and the receive: "
                        "their bytes overlap; receive into other bytes");
  }
  if (send.insisted && receive.insisted && send.insisted != receive.insisted) {
    return make_failure(Errc::invalid_argument,
                        "the send insists on the route {} and the receive on {}; name only one",
                        to_string(*send.insisted), to_string(*receive.insisted));
  }
  return {};
}

Failure late_partner(const Failure& failed_turn, std::uint64_t id) {
  // A first cause is passed on as it is, or it would grow with each pair that it goes through.
  if (failed_turn->code() == Errc::dependency_failed) return failed_turn;
  return make_failure(failed_turn->code(),
                      "its partner failed before this call, and kept its turn [{}]; the next pair "
                      "is not affected, and forget({}) drops such turns",
                      failed_turn->what(), id);
}

std::uint64_t Coordinator::failed_turns() const noexcept {
  const auto count = [](const Matcher& matcher) {
    return matcher.failed_turns(Side::send) + matcher.failed_turns(Side::receive);
  };
  std::uint64_t total = count(matcher_);
  for (const auto& [space, matcher] : spaces_) total += count(matcher);
  return total;
}

Failure Coordinator::choose(const Half& send, const Half& receive, bool overlap,
                            RouteChoice& choice) const {
  if (Failure refusal = check_pair(send, receive, overlap)) return refusal;
  const auto insisted = send.insisted ? send.insisted : receive.insisted;
  choice = routes_.choose(send.device_index, receive.device_index, send.reach, receive.reach,
                          insisted, send.view.size());
  return choice.refusal(insisted);
}

}  // namespace peerlane::transfer
