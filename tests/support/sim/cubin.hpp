#pragma once

#include <cstdint>

namespace sim {

/// What the simulated NVRTC makes and the simulated driver loads: this, then a host kernel's code.
struct CubinHeader {
  static constexpr std::uint64_t expected_magic = 0x6e696275636d6973;

  std::uint64_t magic = expected_magic;
  std::uint64_t code_bytes = 0;
  std::int64_t architecture = 0;
};

}  // namespace sim
