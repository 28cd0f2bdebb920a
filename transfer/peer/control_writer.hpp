#pragma once

#include <vector>

#include "transfer/peer/flood.hpp"
#include "transfer/peer/transport.hpp"

namespace peerlane::transfer {

/// Writes frames to a connection's first socket: one that comes alone at once, and those of a flood
/// many at a time. Guarded by its peer's lock.
class ControlWriter {
 public:
  ControlWriter(Link& link, net::Socket& socket, const Flood& flood)
      : link_(link), socket_(socket), flood_(flood) {}

  /// Takes all of `frames`, unless a write is under way.
  void write(std::string& frames);
  /// Calls it once the frames of the next write have left.
  void after_next(std::function<void()> written) { after_next_.push_back(std::move(written)); }
  /// At a beat: gives the memory of the last write back.
  void shrink();

  [[nodiscard]] bool is_writing() const noexcept { return is_writing_; }

 private:
  bool is_alone();

  Link& link_;
  net::Socket& socket_;
  const Flood& flood_;
  std::string being_written_;
  bool is_writing_ = false;
  std::vector<std::function<void()>> after_next_;
  Time last_end_;
  unsigned quick_writes_ = 0;  ///< In a row.
};

}  // namespace peerlane::transfer
