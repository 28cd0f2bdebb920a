// Controls the simulated CUDA driver: a libcuda.so.1, with an NVRTC, whose GPUs are host memory.
//
// It is stricter than the real one. A broken rule is recorded as a violation, which fails the test,
// even where a real driver would let it pass or would only be slow.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace sim {

/// A thread has this name while it runs a kernel or a copy, so that another process can tell.
inline constexpr const char* busy_thread_name = "sim-gpu-busy";

/// From one GPU's ordinal to another's.
using Direction = std::pair<int, int>;

struct Config {
  int gpus = 2;
  /// Decides which runnable stream takes each next step, and when all of them pause.
  std::uint64_t seed = 1;
  std::uint64_t memory_bytes = std::uint64_t{2} << 30;
  std::set<Direction> without_peer_access{};
  /// Peer access is granted here, and what crosses by it is dropped.
  std::set<Direction> lying{};
  int max_peers = 8;
  /// If not 0, a context's streams share so many in-order hardware queues.
  int connections = 0;
  /// By ordinal; 90 where it is too short.
  std::vector<int> architectures{};
  /// Added to the driver's version, as in CUDA_VERSION, to give NVRTC's.
  int nvrtc_lead = 0;
  /// Copies go through the host unasked, so that only a kernel meets `lying`: one with an
  /// argument that points to the peer.
  bool copies_bypass_peer_access = false;
  /// Whether VMM memory can go to other processes.
  bool exports = true;
  /// If not empty, which of the machine's GPUs each ordinal is. Card N is at 5100:0N:00.0.
  std::vector<int> cards{};
  /// Of what crosses by `lying`, only that for VMM memory is dropped.
  bool lies_only_about_vmm = false;
  /// A kernel that crosses by `lying` faults.
  bool lies_fault = false;
  /// What crosses by `lying` blocks its stream until `end_hangs`.
  bool lies_hang = false;
  /// Whether there is VMM memory on the GPUs, and on the host.
  bool vmm = true;
  bool host_vmm = true;
  /// The GPUs that have no GPUDirect RDMA, and those whose adapters' writes need a flush.
  std::set<int> without_gpu_direct{};
  std::set<int> with_unordered_rdma{};
  /// While a thread waits in a load or a free, the other threads' calls in that context wait too.
  bool loads_block_others = false;
  /// If not empty, events tell a made-up time, in which only contiguous copies take any: between
  /// GPUs by these GB/s, from the copier's to the other, and all others by `bus_speed`.
  std::map<Direction, double> peer_speeds{};
  double bus_speed = 20;
};

/// Starts afresh. What is still alive counts as a violation. Without a call, the environment's
/// PEERLANE_SIM_GPUS gives the number of GPUs, or PEERLANE_SIM_CARDS, a digit for each, `cards`.
/// CUDA_DEVICE_MAX_CONNECTIONS gives `connections`, and PEERLANE_SIM_BLOCKING=1
/// `loads_block_others`.
void reset(const Config& config);

/// Those since the last call.
std::vector<std::string> take_violations();

/// Makes `count` calls fail with the CUresult `error`, after `skip` have passed. An empty `name`
/// counts the calls of every function that a program can go on without: all but those that free.
void fail_calls(const std::string& name, std::uint64_t skip, int error, std::uint64_t count = 1);
/// No more calls fail.
void mend();
/// The call that last failed on request, or empty.
std::string failed_call();

/// Once `skip` calls have passed that a load could block, the next runs `action` first, on its
/// thread.
void interrupt_call(std::uint64_t skip, std::function<void()> action);
/// False if that has begun.
bool cancel_interruption();

/// Lets all go on that `lies_hang` has blocked.
void end_hangs();

/// Makes that plain allocation like one of `cuIpcOpenMemHandle`, which peer access does not open.
void close_to_peers(const void* address);

std::uint64_t call_count(const std::string& name);
/// The processors that the thread could run on, for each call that has made pinned memory.
std::vector<std::set<int>> cpus_of_pinning();
/// The most blocks that a launch has had.
std::uint64_t largest_grid();
/// Of device memory.
std::uint64_t bytes_in_use(int gpu);
int live_contexts(int gpu);
/// Streams, events, modules, graphs, allocations, and VMM handles and ranges.
std::size_t live_objects();

}  // namespace sim
