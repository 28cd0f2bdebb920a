// The bytes of a `Remote`.
#pragma once

#include <memory>
#include <string>

#include "views/manifest.hpp"
#include "views/selection.hpp"

namespace peerlane::detail {

/// What a look-up has learnt of an exposure. A node takes it from its client, so whoever serves an
/// access checks it again.
struct Exposed {
  std::string peer;  ///< Empty for this runtime.
  std::string name;
  std::uint64_t id = 0;  ///< No other exposure has it, in any runtime.
  std::uint64_t size = 0;
  bool writable = false;
  std::uint64_t incarnation = 0;
  Manifest manifest{};
};

struct RemoteView {
  std::shared_ptr<const Exposed> exposed;
  Selection bytes;  ///< Its addresses are offsets in the exposure, and lie within `exposed->size`.
};

}  // namespace peerlane::detail
