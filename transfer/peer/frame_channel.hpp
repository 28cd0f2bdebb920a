#pragma once

#include <memory>
#include <string>

#include "net/channel.hpp"
#include "transfer/peer/frame_reader.hpp"

namespace peerlane::transfer {

/// Frames through the rings of a channel in shared memory. Not thread-safe.
class FrameChannel {
 public:
  explicit FrameChannel(std::unique_ptr<net::Channel> rings) : rings_(std::move(rings)) {}

  [[nodiscard]] net::Channel& rings() const noexcept { return *rings_; }
  [[nodiscard]] bool is_flushed() const noexcept { return written_ == out_.size(); }

  /// Calls `handle(frame, body)` for each frame that has come. Throws what ends the connection.
  template <class Handle>
  void read(Handle handle) {
    rings_->read(in_);
    in_.erase(0, in_.size() - take_frames(in_, handle).size());
    release_if_large(in_);
  }

  /// Takes as much of `outbox` as has room.
  void write(std::string& outbox) {
    while (true) {
      if (!is_flushed()) written_ += rings_->write(std::string_view(out_).substr(written_));
      if (!is_flushed()) return;
      out_.clear();
      written_ = 0;
      release_if_large(out_);
      if (outbox.empty()) return;
      out_.swap(outbox);
    }
  }

 private:
  /// A long frame does not keep its memory for good.
  static void release_if_large(std::string& bytes) {
    if (bytes.empty() && bytes.capacity() > Frame::longest_message) bytes.shrink_to_fit();
  }

  const std::unique_ptr<net::Channel> rings_;
  std::string in_;
  std::string out_;
  std::size_t written_ = 0;
};

}  // namespace peerlane::transfer
