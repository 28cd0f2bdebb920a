#pragma once

#include <peerlane/transfer.hpp>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "device/copier.hpp"

namespace peerlane::transfer {

struct Choice {
  Route route = Route::direct;
  const char* reason = "";  ///< A literal, so that a report outlives everything.
  bool fallback = false;    ///< Slower than what such a pair could have.
};

/// The route from each device to each other. Constant once built.
class RouteTable {
 public:
  /// Enables and probes peer access, once for each direction between two contexts: for plain
  /// memory, and for that of pools that `export` or not. Throws `device_lost` if that makes a GPU
  /// fault or hang.
  RouteTable(std::span<const device::Site> sites, bool exports);

  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  [[nodiscard]] Choice choose(std::size_t from, std::size_t to,
                              backend::Reach source = backend::Reach::peers,
                              backend::Reach target = backend::Reach::peers) const;

 private:
  struct Way {
    Choice choice;
    bool by_peer_access = false;
    bool one_context = false;
  };

  static Way examine(const device::Site& site, backend::Context& to, bool exports);

  std::size_t size_;
  std::vector<Way> ways_;
};

}  // namespace peerlane::transfer
