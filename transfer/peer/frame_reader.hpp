#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "transfer/peer/frame.hpp"

namespace peerlane::transfer {

/// Calls `handle(frame, body)` for each whole frame at the start of `bytes`, and returns the rest.
/// Throws what ends the connection.
template <class Handle>
std::string_view take_frames(std::string_view bytes, Handle& handle) {
  for (Frame frame; bytes.size() >= sizeof frame;
       bytes.remove_prefix(sizeof frame + frame.length)) {
    bytes.copy(frame.bytes().data(), sizeof frame);
    frame.check_length();
    if (bytes.size() - sizeof frame < frame.length) break;
    handle(frame, bytes.substr(sizeof frame, frame.length));
  }
  return bytes;
}

/// Finds the frames in bytes that come in any portions. It copies only a frame that is cut.
class FrameReader {
 public:
  /// As `take_frames`.
  template <class Handle>
  void take(std::string_view bytes, Handle handle) {
    while (!cut_.empty() && !bytes.empty()) {
      Frame frame;
      if (cut_.size() >= sizeof frame) cut_.copy(frame.bytes().data(), sizeof frame);
      const std::string_view missing = bytes.substr(0, sizeof frame + frame.length - cut_.size());
      bytes.remove_prefix(missing.size());
      if (take_frames(cut_.append(missing), handle).empty()) std::string().swap(cut_);
    }
    cut_.append(take_frames(bytes, handle));
  }

 private:
  std::string cut_;
};

}  // namespace peerlane::transfer
