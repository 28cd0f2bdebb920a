// Whether and where a neighbour can map a view.
#pragma once

#include "transfer/transports/ipc/loans.hpp"

namespace peerlane::transfer {

/// `segments` hold `view`. With none, the place is hidden.
Place place_of(const memory::Registrations& segments, const Selection& view);

/// Whether they can be mapped only by IPC handles, which keep their owners.
bool needs_loan(const memory::Registrations& segments);

/// `neighbour` may be null. `max_lent` is the limit of `Loans::may_lend`.
bool may_map(const memory::Registrations& segments, const Neighbour* neighbour, Loans& loans,
             std::uint64_t max_lent);

}  // namespace peerlane::transfer
