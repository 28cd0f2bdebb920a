#pragma once

#include "tests/support/sim/sim.hpp"

namespace test {

/// `sim::reset`, with the seed of this run.
void simulate(sim::Config machine);

}  // namespace test
