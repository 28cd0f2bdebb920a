#pragma once

#include <array>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "base/ownership.hpp"
#include "device/command.hpp"
#include "device/completion_check.hpp"
#include "device/copier.hpp"

namespace peerlane::device {

enum class Direction { upload, download };

/// A copy, not empty, between any memory that the device reaches.
struct Move {
  Selection to;
  Selection from;
  backend::Ends ends;
  Plan plan;
  const std::atomic<bool>* is_abandoned = nullptr;  ///< `done` keeps it alive.
  Done done{};
  /// Of a chunk of staging. Such moves keep their order, and each ends by itself.
  std::optional<Direction> direction{};
};

/// Makes the copies that routes ask of one device, which wait for nothing. Small ones share
/// kernels, and have a stream to themselves. Confined to that device's server.
class CopyQueue {
 public:
  struct Events {
    std::function<void()> on_fence;  ///< As `Context::make_stream` takes it.
    std::function<void(const Failure&)> on_fault;
  };

  /// `flag` is a word of pinned memory that holds 0; or 0 on `host`.
  CopyQueue(backend::Context& context, Copier& copier, Address flag, Events events);

  void add(Move move);
  void sweep_soon() noexcept { must_sweep_ = true; }
  /// Issues what has room, and ends what has finished. False if there was neither.
  bool step();
  [[nodiscard]] bool is_busy() const noexcept { return unfinished_ > 0; }
  /// Once it is not busy.
  void close() noexcept { lines_ = {}; }

 private:
  struct Batch {
    std::size_t moves = 1;
    Failure refusal{};
    CompletionCheck completion{};  ///< Without a fence if there was no stream for it.
  };
  struct Line {
    std::unique_ptr<backend::Stream> stream;
    std::deque<Move> moves;  ///< The first `issued` are in `running`.
    std::size_t issued = 0;
    std::deque<Batch> running;
  };

  Line& line_for(const Move& move);
  void sweep(Line& line);
  void issue(Line& line);
  void copy_apart(Line& line, Batch& batch);
  void share(Line& line, Batch& batch);
  bool reap(Line& line);

  OwningThread thread_;
  backend::Context& context_;
  Copier& copier_;
  kernels::Signal signal_;
  const Events events_;
  /// One for small copies; two for the others, so that one's end overlaps the next one's start;
  /// and one for each `Direction` of staging.
  std::array<Line, 5> lines_;
  std::size_t unfinished_ = 0;
  bool must_sweep_ = false;
};

}  // namespace peerlane::device
