#pragma once

#include <peerlane/peerlane.hpp>

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "tools/cli/selection.hpp"

namespace peerlane::cli {

using Json = nlohmann::ordered_json;

Json to_json(const DeviceInfo& device);
void print_json(const Json& document);

/// `Using cuda:0,cuda:1 (all GPUs).`
void print_selection(const Selection& selection);

}  // namespace peerlane::cli
