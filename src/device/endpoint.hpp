#pragma once

#include <atomic>
#include <functional>

#include "backend/backend.hpp"
#include "base/failure.hpp"
#include "device/planner.hpp"
#include "views/selection.hpp"

namespace peerlane::device {

class Copier;

/// All that a route may ask of a device server. Thread-safe.
class Endpoint {
 public:
  enum class Direction { upload, download };
  using Done = std::function<void(const Failure&)>;
  /// A copy, not empty, between any memory that the device reaches.
  struct Move {
    Selection to;
    Selection from;
    backend::Ends ends;
    Plan plan;
    const std::atomic<bool>* is_abandoned;  ///< `done` keeps it alive.
    Done done{};
  };

  Endpoint() = default;
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  virtual ~Endpoint() = default;

  [[nodiscard]] virtual backend::Context& context() const noexcept = 0;
  [[nodiscard]] virtual const Copier& copier() const noexcept = 0;

  /// Runs `task` on the server's thread.
  virtual void post(std::function<void()> task) = 0;

  /// Copies between the device and pinned memory, after no other work. Calls `done` on the server's
  /// thread once the device has stopped touching both.
  virtual void copy(Direction direction, Selection view, Address host, Done done) = 0;
  /// The same for a move, which may overtake others.
  virtual void move(Move move) = 0;
  /// Has the abandoned moves that it has not begun fail soon.
  virtual void drop_abandoned() = 0;
};

}  // namespace peerlane::device
