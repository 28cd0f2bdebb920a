#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transfer/peer/transport.hpp"
#include "transfer/transports/ipc/board.hpp"

namespace peerlane::transfer {

/// The process at the other end of a channel.
struct Neighbour {
  /// Sends this process's `devices` frame. `gpus` is its body, and `board` is null if none could be
  /// made.
  static void greet(Link& link, std::string_view gpus, bool can_push, const OwnBoard* board);

  /// `has_gpu` is of this end.
  Neighbour(const Frame& devices, std::string_view body, net::Channel& channel,
            std::shared_ptr<OwnBoard> own, bool has_gpu);

  /// Empty for a `host` device. Throws `peer_lost` if it has no such device.
  [[nodiscard]] const std::string& gpu_of(std::uint8_t device) const;
  [[nodiscard]] bool has_device(bool on_host) const;
  /// Whether it has a device on that context's GPU.
  [[nodiscard]] bool shares_gpu(const backend::Context& context) const;
  /// With a `board`: whether it has exited, and so its GPU work has too. Any thread may ask. It is
  /// never known if neither end has a GPU.
  [[nodiscard]] bool is_gone() const;

  std::vector<std::string> gpus;
  /// Null unless both ends have a board. Without, neither pushes, nor gives an IPC handle.
  std::shared_ptr<const OwnBoard> own_board;
  std::shared_ptr<const PeersBoard> board;
  bool can_push = false;
  bool is_this_process = false;
};

}  // namespace peerlane::transfer
