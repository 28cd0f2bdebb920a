// A mark is the `Failure` that later readers of some bytes get. The application writes wrapped
// memory unseen, so a mark there must be able to end without a write.
#pragma once

#include <atomic>
#include <memory>

#include "base/failure.hpp"

namespace peerlane::scheduler {

/// The deleter of a mark that can end, which holds its state.
struct EndableMark {
  void operator()(const Error* /*unowned*/) const noexcept {}

  Failure lasting;
  bool has_ended = false;
};

/// A mark with the same error, for `end_mark`.
inline Failure endable_mark(const Failure& lasting) {
  return {lasting.get(), EndableMark{lasting}};
}

/// The same error as a mark that never ends.
inline const Failure& lasting_mark(const Failure& mark) noexcept {
  const auto* const state = std::get_deleter<EndableMark>(mark);
  return state != nullptr ? state->lasting : mark;
}

/// Thread-safe. Does nothing to null, or to a lasting one.
inline void end_mark(const Failure& mark) noexcept {
  if (auto* const state = std::get_deleter<EndableMark>(mark))
    std::atomic_ref(state->has_ended).store(true);
}

inline bool is_in_force(const Failure& mark) noexcept {
  auto* const state = std::get_deleter<EndableMark>(mark);
  return state != nullptr ? !std::atomic_ref(state->has_ended).load() : mark != nullptr;
}

}  // namespace peerlane::scheduler
