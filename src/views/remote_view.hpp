// The bytes of a `Remote`.
#pragma once

#include <memory>
#include <string>

#include "base/failure.hpp"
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

inline Failure read_only_failure(std::string_view name) {
  return make_failure(Errc::invalid_argument,
                      "the exposure {} is read-only; its owner must expose it as writable",
                      quote(name));
}

}  // namespace peerlane::detail
