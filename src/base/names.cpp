// The names of routes, movers and the states of peers.
#include <peerlane/peers.hpp>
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

std::string_view to_string(PeerState state) noexcept {
  switch (state) {
    case PeerState::connecting: return "connecting";
    case PeerState::connected: return "connected";
    case PeerState::silent: return "silent";
    case PeerState::lost: return "lost";
  }
  return "unknown";
}

}  // namespace peerlane
