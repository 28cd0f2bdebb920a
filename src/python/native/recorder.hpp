#pragma once

#include <deque>

#include "python/native/stream.hpp"

namespace peerlane::python {

/// What the calls of a plan need of Python at each run. Destroyed under the GIL.
struct PlanStreams {
  /// A framework's current stream. The recorded calls have this object's address in its place.
  struct Followed {
    [[nodiscard]] Stream placeholder() const { return const_cast<Followed*>(this); }

    CurrentStream current;
    const Place* place = nullptr;
  };
  /// A copy's destination on another GPU, whose writes come after that stream.
  struct Destination {
    Buffer buffer;
    int ordinal = 0;
    Stream placeholder;
  };

  std::deque<Followed> followed;
  std::vector<HeldStream> named;  ///< Those that calls were given.
  std::vector<Destination> destinations;
};

/// Fills in a `PlanStreams` while this thread records the calls to one runtime.
class Recorder {
 public:
  /// `places` are all of that runtime's.
  Recorder(std::span<const PlacePtr> places, PlanStreams& filled)
      : streams(filled), places_(places), outer_(std::exchange(innermost, this)) {}
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder() { innermost = outer_; }

  /// Null unless this thread records the calls to it.
  static Recorder* of(const Place& place) noexcept {
    for (Recorder* each = innermost; each != nullptr; each = each->outer_) {
      if (place.index < each->places_.size() && each->places_[place.index].get() == &place)
        return each;
    }
    return nullptr;
  }

  Stream placeholder_for(const CurrentStream& current, const Place& place) {
    for (const PlanStreams::Followed& known : streams.followed) {
      if (known.current == current && known.place->ordinal == place.ordinal)
        return known.placeholder();
    }
    return streams.followed.emplace_back(PlanStreams::Followed{current, &place}).placeholder();
  }

  PlanStreams& streams;

 private:
  static constinit inline thread_local Recorder* innermost = nullptr;

  const std::span<const PlacePtr> places_;
  Recorder* const outer_;
};

}  // namespace peerlane::python
