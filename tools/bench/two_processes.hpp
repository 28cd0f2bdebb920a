// `transfer`, `small` and `blocks`, from one process to another. Each uses its first device.
#pragma once

#include <string>
#include <string_view>

#include "tools/bench/cases.hpp"

namespace peerlane::bench {

inline constexpr const char* sender_name = "sender";
inline constexpr const char* receiver_name = "receiver";

[[nodiscard]] bool runs_between_processes(std::string_view name);

/// Waits for the receiver, and returns the UUID of its GPU, or nothing on `host`.
std::string meet_receiver(const Runtime& runtime, Timeout timeout);
/// Measures and reports. If `wrapped`, it sends memory that cannot be exported.
void run_as_sender(const Setup& setup, std::string_view name, bool wrapped);
/// Does what the sender says, until that has finished.
void run_as_receiver(const Setup& setup);

}  // namespace peerlane::bench
