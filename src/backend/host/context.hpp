#pragma once

#include <memory>

#include "backend/backend.hpp"

namespace peerlane::backend::host {

class Processors;

DeviceInfo describe();

/// A new `host` device. Devices given the same `processors` share them; they are made if null.
std::shared_ptr<Context> open(std::shared_ptr<Processors>& processors);

}  // namespace peerlane::backend::host
