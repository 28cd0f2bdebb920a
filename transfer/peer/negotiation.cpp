#include "transfer/peer/negotiation.hpp"

#include <thread>
#include <utility>

namespace peerlane::transfer {

void negotiate(std::span<Negotiation> all, std::chrono::nanoseconds patience) {
  using Patience = Batches::Patience;
  constexpr std::chrono::milliseconds longest_look{10};
  const Time start = Clock::now();
  std::chrono::nanoseconds waited{};
  std::chrono::nanoseconds paused{};
  for (Spinner spinner;; spinner.pause()) {
    bool are_decided = true;
    for (Negotiation& each : all) {
      if (!each.is_decided() && !each.peer) each.state = Agreement::State::refused;
      if (each.is_decided()) continue;
      each.peer->attend([&](Session& session) {
        const std::chrono::nanoseconds before = std::exchange(waited, Clock::now() - start);
        if (waited - before > longest_look) paused += waited - before - longest_look;
        // A sender that was paused must not confirm what its receiver has given up on. A receiver
        // that was has yet to read the verdict.
        const auto longest =
            std::min<std::chrono::nanoseconds>(each.timeout, each.peer->context.own.peer_timeout);
        const auto overdue =
            waited - patience - (each.side == Side::send ? longest / 4 : longest + paused);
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
