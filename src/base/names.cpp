// The names of routes and movers.
#include <peerlane/transfer.hpp>

namespace peerlane {

std::string_view to_string(Route route) noexcept {
  switch (route) {
    case Route::direct: return "direct";
    case Route::staged: return "staged";
    case Route::tcp: return "tcp";
    case Route::ipc: return "ipc";
    case Route::ucx: return "ucx";
  }
  return "unknown";
}

std::string_view to_string(Mover mover) noexcept {
  switch (mover) {
    case Mover::copy: return "copy";
    case Mover::copy_2d: return "copy_2d";
    case Mover::copy_3d: return "copy_3d";
    case Mover::batch: return "batch";
    case Mover::kernel: return "kernel";
  }
  return "unknown";
}

}  // namespace peerlane
