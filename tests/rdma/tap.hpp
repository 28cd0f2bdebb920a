// A library that stands between peerlane and the real UCX. It records what passes, fails on
// request, and has UCX take the simulated GPUs' memory, which is the host's.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "base/extent.hpp"

namespace tap {

struct Registration {
  peerlane::Extent extent;
  bool on_gpu = false;
  std::thread::id thread;
};

struct Read {
  peerlane::Extent to;
  peerlane::Extent from;
};

struct Log {
  std::vector<Registration> registrations;
  std::vector<Read> reads;
  std::map<std::string, std::string> settings;  ///< The last of each.
};

enum class Fate { passes, fails, is_spoilt };

struct Faults {
  /// No link gets on, except to close.
  bool is_stalled = false;
  /// UCX is asked for none of one that fails, and for only half of one that is spoilt.
  std::function<Fate(const Read&)> fate{};
  /// Whether UCX registers that GPU memory with no adapter, as it does without a kernel module.
  std::function<bool()> skips_adapters{};
  std::function<bool(peerlane::Extent)> refuses{};
};

/// Since the last call.
Log take_log();
/// Those that it has logged since the program began, and that are not undone.
std::size_t live_gpu_registrations();
void set(Faults next);

}  // namespace tap
