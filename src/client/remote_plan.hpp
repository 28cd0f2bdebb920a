#pragma once

#include "client/link.hpp"
#include "runtime/call.hpp"

namespace peerlane::client {

/// Has the node check and plan the calls. `service` owns `link`.
std::shared_ptr<detail::Planned> make_plan(std::shared_ptr<detail::Service> service, Link& link,
                                           std::vector<detail::Call> calls);

}  // namespace peerlane::client
