#pragma once

#include <atomic>
#include <cstddef>
#include <string>
#include <vector>

namespace peerlane {

/// Where the application has called from, for PEERLANE_BACKTRACE.
class CallStack {
 public:
  static constexpr std::size_t max_frames = 64;

  ~CallStack();  // Not inline, so that a holder which has none stays small.

  /// On a thread of the application's. What it finds holds for the whole process.
  static void read_setting();
  static bool is_wanted() noexcept { return wanted.load(std::memory_order_relaxed); }

  /// This thread's, for the caller to own; or null for lack of memory. It takes only addresses,
  /// which `text` looks up.
  [[gnu::cold]] static const CallStack* capture() noexcept;
  /// For an interpreter, whose own stack tells its user nothing: from now on, `capture` on this
  /// thread gives these lines.
  static void substitute(std::string lines);

  /// A line for each frame, the innermost first. Each begins with a line break.
  [[nodiscard]] std::string text() const;

 private:
  static inline std::atomic<bool> wanted{false};

  std::vector<const void*> frames_;
  std::string lines_;
};

}  // namespace peerlane
