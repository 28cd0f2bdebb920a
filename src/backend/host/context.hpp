#pragma once

#include <memory>

#include "backend/backend.hpp"

namespace peerlane::backend::host {

class Processors;

DeviceInfo describe();

/// False only if the system is known to be unable to read the byte, as it is with GPU memory.
bool readable(Address address);

/// A new `host` device. Devices given the same `processors` share them; they are made if null.
std::shared_ptr<Context> open(std::shared_ptr<Processors>& processors);

}  // namespace peerlane::backend::host
