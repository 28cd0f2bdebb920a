// What a runtime tells `peerlane status`.
#pragma once

#include <string>
#include <string_view>

#include "runtime/local_service.hpp"
#include "scheduler/scheduler.hpp"

namespace peerlane::runtime {

class CapturedGraphs;

/// As JSON. It calls no driver and waits for none, so it answers while the application is stuck.
std::string status_report(Hosting& hosting, scheduler::Scheduler& scheduler, CapturedGraphs& graphs,
                          std::string_view name, Time opened);

}  // namespace peerlane::runtime
