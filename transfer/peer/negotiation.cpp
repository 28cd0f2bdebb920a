#include "transfer/peer/negotiation.hpp"

#include <thread>

namespace peerlane::transfer {

void negotiate(std::span<Negotiation> all, std::chrono::nanoseconds patience) {
  using Patience = Batches::Patience;
  const Time start = Clock::now();
  std::chrono::nanoseconds waited{};
  for (Spinner spinner;; spinner.pause()) {
    bool are_decided = true;
    for (Negotiation& each : all) {
      if (!each.is_decided() && !each.peer) each.state = Agreement::State::refused;
      if (each.is_decided()) continue;
      each.peer->attend([&](Session& session) {
        waited = Clock::now() - start;
        // A sender that was paused must not confirm what its receiver has given up on.
        const auto longest =
            std::min<std::chrono::nanoseconds>(each.timeout, each.peer->context.own.peer_timeout);
        const auto overdue = waited - patience - (each.side == Side::send ? longest / 4 : longest);
        session.batches.advance(each, waited <= patience         ? Patience::fresh
                                      : overdue > overdue.zero() ? Patience::gone
                                                                 : Patience::spent);
      });
      are_decided &= each.is_decided();
    }
    if (are_decided) return;
    if (waited > Spinner::limit())
      std::this_thread::sleep_for(
          std::min<std::chrono::nanoseconds>(waited / 32, std::chrono::milliseconds(1)));
  }
}

}  // namespace peerlane::transfer
