#pragma once

#include <string>
#include <string_view>

namespace peerlane::backend::host {

/// Turns each `extern __shared__ T name[];` into a reference to the block's dynamic shared memory,
/// which no macro can do. Comments, literals and line numbers stay as they are.
std::string bind_dynamic_shared(std::string_view source);

}  // namespace peerlane::backend::host
