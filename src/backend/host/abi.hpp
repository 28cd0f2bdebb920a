// The boundary between a compiled host kernel and the library. Its text is also compiled into every
// kernel, so it includes nothing.
#ifndef PEERLANE_BACKEND_HOST_ABI_HPP
#define PEERLANE_BACKEND_HOST_ABI_HPP

namespace peerlane::backend::host::abi {

inline constexpr unsigned max_block_threads = 1024;
inline constexpr unsigned max_shared_bytes = 227 * 1024;

struct Index {
  unsigned x, y, z;
};

/// What a block barrier tells each thread.
struct BarrierCount {
  unsigned threads;
  unsigned votes;
};

/// What a warp exchange tells each lane.
struct Exchange {
  unsigned lanes;  ///< Those of the mask that had not returned from the kernel.
  const unsigned long long* values;
};

/// One block being run. `thread` is a linear index in it.
struct Block {
  Index grid;
  Index size;
  Index index;
  unsigned next_thread;
  const void* arguments;
  BarrierCount (*barrier)(Block* block, unsigned thread, bool vote);
  Exchange (*exchange)(Block* block, unsigned thread, unsigned mask, unsigned long long value);
  void (*fault)(Block* block, const char* reason);  ///< Does not return.
};

struct Parameter {
  unsigned offset;
  unsigned size;
  unsigned type;
};

/// What a compiled kernel exports, as `peerlane_entry_<number>`.
struct Entry {
  /// Runs threads from `next_thread` on until none is left to start. When one has to wait for
  /// others, the library calls this again on another stack.
  void (*run)(Block* block);
  unsigned parameter_count;
  const Parameter* parameters;
};

}  // namespace peerlane::backend::host::abi

#endif
