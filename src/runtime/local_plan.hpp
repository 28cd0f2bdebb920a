#pragma once

#include "runtime/plan_drafts.hpp"

namespace peerlane::runtime {

/// `service` owns `context`. Throws what one of the calls would throw whenever it is made.
std::shared_ptr<detail::Planned> make_plan(std::shared_ptr<detail::Service> service,
                                           PlanContext& context, std::vector<detail::Call> calls);

/// Calls `visit`, under no lock and until it returns false, for each member of a group that has not
/// succeeded; or for any other operation itself. Returns whether it came to the end.
///
/// The halves come last: what is issued once a stream waits for one may lie behind that stream.
bool for_each_member(PlanContext& context, detail::Completion& completion,
                     const std::function<bool(Operation&)>& visit);

/// The same for those that are halves, the last first: one that is stopped may let a later one go.
void for_each_half(PlanContext& context, detail::Completion& completion,
                   const std::function<void(TransferOperation&)>& visit);

}  // namespace peerlane::runtime
