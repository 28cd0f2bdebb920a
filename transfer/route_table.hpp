#pragma once

#include <peerlane/transfer.hpp>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "device/copier.hpp"
#include "transfer/route_choice.hpp"

namespace peerlane::transfer {

/// The route from each device to each other. Constant once built.
class RouteTable {
 public:
  /// Enables and probes peer access, once for each direction between two contexts: for plain
  /// memory, and for that of pools that `export` or not. Throws `device_lost` if that makes a GPU
  /// fault or hang.
  RouteTable(std::span<const device::Site> sites, bool exports);

  /// It is the route that is `insisted` on, if the pair can have that.
  [[nodiscard]] RouteChoice choose(std::size_t from, std::size_t to, backend::Reach source = {},
                                   backend::Reach target = {}, std::optional<Route> insisted = {},
                                   std::uint64_t bytes = ~std::uint64_t{0}) const;

 private:
  struct Way {
    RouteChoice choice;
    std::uint32_t writer = 0;  ///< The sender's `gpu_bit`, if it goes by peer access.
    bool one_context = false;
    bool reads = false;    ///< The sender's GPU can also read the other's memory.
    bool is_slow = false;  ///< Only small transfers take it unasked.
  };

  static Way examine(const device::Site& site, backend::Context& to, bool exports);

  std::size_t size_;
  std::vector<Way> ways_;
};

}  // namespace peerlane::transfer
