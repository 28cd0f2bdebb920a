#pragma once

#include <boost/crc.hpp>
#include <cstdint>
#include <string_view>

namespace peerlane {

/// CRC-64/XZ. It finds damage, and is no defence against forgery.
inline std::uint64_t checksum(std::string_view bytes) {
  boost::crc_optimal<64, 0x42f0e1eba9ea3693, ~std::uint64_t{0}, ~std::uint64_t{0}, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return crc.checksum();
}

}  // namespace peerlane
