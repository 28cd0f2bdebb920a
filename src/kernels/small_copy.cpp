#include "kernels/small_copy.hpp"

#include <cstddef>

#include "embedded/small_copy.hpp"

namespace peerlane::kernels {

backend::Unit SmallCopy::unit() {
  return {{.source = std::string(embedded::small_copy), .name = "small_copy.cu"}, {"small_copy"}};
}

void SmallCopy::launch(backend::Stream& stream, const backend::Function& function, Address to,
                       Extent from, Signal signal) {
  struct Arguments {
    Address to;
    Address from;
    Signal signal;
    std::uint32_t bytes;
  };
  const Arguments arguments{to, from.begin, signal, static_cast<std::uint32_t>(from.size())};
  const auto packed = std::as_bytes(std::span(&arguments, 1))
                          .first(offsetof(Arguments, bytes) + sizeof arguments.bytes);
  stream.launch({&function, {{1, 1, 1}, {256, 1, 1}, 0}, packed});
}

}  // namespace peerlane::kernels
