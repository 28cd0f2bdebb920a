// Values that the C++ API never passes, and a binding for a dynamic language needs.
#pragma once

#include <peerlane/detail/argument.hpp>

#include <cstdint>

namespace peerlane::detail {

// Arguments whose type is that of the kernel's parameter.
inline constexpr Kind any_integer{'I'};   ///< Given as `std::int64_t`.
inline constexpr Kind any_floating{'F'};  ///< Given as `double`.
inline constexpr Kind any_array{'A'};     ///< A `Tensor`, or a pointer if it is contiguous.

/// As a stream's handle: the legacy default stream on the operation's GPU. It is the current
/// context's if that is on this GPU, as a green one may be, and otherwise the device's.
inline constexpr std::uintptr_t own_default_stream = ~std::uintptr_t{0};
/// The same for the calling thread's own default stream. No other handle is as high as these two.
inline constexpr std::uintptr_t own_per_thread_stream = ~std::uintptr_t{1};

/// The deleter of an owner that any thread may drop, a server's too, since it never waits for long.
/// That spares the owner its way to the callback thread.
struct DroppedAnywhere {
  void operator()(void* owner) const { drop(owner, release); }

  void (*drop)(void* owner, void (*release)(void*));
  void (*release)(void*);
};

}  // namespace peerlane::detail
