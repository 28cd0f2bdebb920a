#pragma once

#include <string>
#include <string_view>

namespace peerlane::backend {

struct DeviceName {
  bool host = false;
  int ordinal = 0;   ///< Of the GPU, unless `uuid` names it.
  std::string uuid;  ///< `GPU-...`, in lower-case hexadecimal.
  bool private_context = false;
};

/// Throws `invalid_argument`, with the forms that are valid.
DeviceName parse_device_name(std::string_view text);

}  // namespace peerlane::backend
