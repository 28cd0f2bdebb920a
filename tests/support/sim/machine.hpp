// The simulated driver's state. One mutex guards all of it.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "backend/host/grid_runner.hpp"
#include "backend/host/module.hpp"
#include "base/clock.hpp"
#include "base/descriptor.hpp"
#include "base/extent.hpp"
#include "base/worker.hpp"
#include "tests/support/sim/sim.hpp"

namespace sim {

/// Set when a stream passes the record that made it.
using Mark = std::shared_ptr<bool>;

struct Step {
  std::function<CUresult()> work{};  ///< Runs unlocked; an error is a fault of the context.
  Mark wait{};
  Mark signal{};
  /// If not 0, it waits until this word of the host's has reached `awaited`.
  peerlane::Address word = 0;
  std::uint32_t awaited = 0;
  std::uint64_t number = 0;
  CUfunction function = nullptr;  ///< Of a launch.
  std::shared_ptr<void> keeps{};
};

/// Nodes of a graph, by index.
using Nodes = std::set<std::size_t>;

/// A stream capture, which other streams join by waiting for its events.
struct Capture {
  std::uint64_t id = 0;
  CUgraph graph = nullptr;
  CUstream origin = nullptr;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::thread::id thread;
  bool is_invalidated = false;
};

}  // namespace sim

struct CUctx_st {
  int gpu = 0;
  int retains = 0;  ///< 0 for one that is not primary.
  CUresult fault = CUDA_SUCCESS;
  int blockers = 0;  ///< Threads in a call that keeps others out.
  std::set<CUcontext> peers;
  CUstream default_stream = nullptr;
  CUcontext primary = nullptr;  ///< Of a green context, which has its memory, modules and peers.
};

struct CUstream_st {
  CUcontext context = nullptr;
  std::uint64_t id = 0;
  std::deque<sim::Step> steps;  ///< The first may be running.
  bool running = false;
  std::shared_ptr<sim::Capture> capture;
  sim::Nodes captured;                      ///< What its next node follows.
  std::chrono::nanoseconds made_up_time{};  ///< As `Config::peer_speeds` has it.
};

struct CUevent_st {
  CUcontext context = nullptr;
  sim::Mark recorded;
  std::shared_ptr<peerlane::Time> time;  ///< Null for an event without timing.
  // If its last record was captured.
  std::shared_ptr<sim::Capture> capture;
  sim::Nodes captured;
};

struct CUfunc_st {
  CUcontext context = nullptr;
  std::shared_ptr<const peerlane::backend::host::HostFunction> code;
  int max_dynamic_shared = 48 * 1024;
  int largest_cluster = 8;
};

struct CUmod_st {
  CUcontext context = nullptr;
  std::shared_ptr<peerlane::backend::host::HostModule> code;
  std::map<std::string, CUfunc_st> functions;
};

/// A library of one kernel, with a module for each context that has asked for it.
struct CUlib_st {
  std::string image;
  std::string symbol;
  std::map<CUcontext, CUmodule> modules;
};

struct CUgraphNode_st {
  sim::Step step;
  sim::Nodes after;
};

/// Its destructor is called with the last of these pointers.
struct CUuserObject_st {
  std::shared_ptr<void> reference;
};

struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
  std::vector<std::shared_ptr<void>> user_objects;
};

struct CUgraphExec_st {
  CUgraph_st copy;
  CUgraph graph = nullptr;  ///< It may be gone.
  sim::Mark last_replay;
};

namespace sim {

using Lock = std::unique_lock<std::mutex>;

inline constexpr int max_shared_bytes = 227 * 1024;
inline constexpr int multiprocessors = 4;
/// In place of a GPU, for VMM memory.
inline constexpr int host = -1;

struct Allocation {
  enum class Kind { plain, pinned, registered, pool, vmm };

  Kind kind = Kind::plain;
  peerlane::Extent extent;
  CUcontext context = nullptr;  ///< Null for pool and VMM memory.
  int gpu = 0;
  bool portable = false;
  std::set<int> access{};  ///< The GPUs that may use pool or VMM memory.
  bool imported = false;
  std::uint64_t id = 0;
  /// Of plain and VMM memory: what other processes can map.
  std::shared_ptr<struct Physical> physical{};
  unsigned opens = 0;  ///< Of memory from an IPC handle.

  [[nodiscard]] bool is_on_host() const {
    return kind == Kind::pinned || kind == Kind::registered || gpu == host;
  }
};

/// What a VMM handle stands for.
struct Physical {
  peerlane::Descriptor file;
  std::uint64_t bytes = 0;
  int gpu = 0;
  bool exportable = false;
  bool imported = false;
  std::string ipc_handle{};
};

/// Thrown inside a driver call to make it return `result`.
struct Refusal {
  CUresult result;
};

template <class T>
using Registry = std::map<T*, std::unique_ptr<T>>;

struct Machine {
  Machine();
  ~Machine();

  std::mutex mutex;
  Config config;
  bool initialised = false;
  std::vector<std::string> violations;
  std::map<std::string, std::uint64_t, std::less<>> calls;
  std::vector<std::set<int>> cpus_of_pinning;

  struct {
    std::string name;
    std::uint64_t skip = 0;
    std::uint64_t count = 0;
    CUresult error = CUDA_SUCCESS;
    std::string failed;
  } injection;
  struct {
    std::uint64_t skip = 0;
    std::function<void()> action;
  } interruption;

  Registry<CUctx_st> contexts;
  Registry<CUstream_st> streams;
  Registry<CUevent_st> events;
  Registry<CUmod_st> modules;
  Registry<CUlib_st> libraries;
  Registry<CUgraph_st> graphs;
  Registry<CUgraphExec_st> executables;
  Registry<CUuserObject_st> user_objects;
  std::map<peerlane::Address, Allocation> allocations;
  std::map<peerlane::Address, peerlane::Extent> reservations;
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<Physical>> physical;

  // The executor's.
  std::condition_variable progress;
  std::condition_variable work;
  Mark hangs_ended = std::make_shared<bool>(false);
  std::mt19937_64 random;
  std::uint64_t next_number = 1;
  std::vector<std::thread> workers;
  std::size_t busy_workers = 0;
  peerlane::Time turn_ends;
  bool stopping = false;
  peerlane::backend::host::GridRunner runner{"sim-blocks"};
  std::optional<peerlane::Worker> destructors;  ///< Of user objects.
};

Machine& machine();

/// One driver call: it holds the lock, is counted, and fails if it was asked to.
class Call {
 public:
  explicit Call(const char* name);

  /// Records a violation, and refuses the call.
  [[noreturn]] void violate(const std::string& rule,
                            CUresult result = CUDA_ERROR_INVALID_VALUE) const;

  /// The thread's current context, which must exist and be healthy.
  [[nodiscard]] CUcontext context() const;
  /// A live stream, with the default ones resolved.
  [[nodiscard]] CUstream stream(CUstream handle) const;
  /// A stream to put work into: it belongs to the current context.
  [[nodiscard]] CUstream own_stream(CUstream handle) const;

  template <class T>
  T* live(const Registry<T>& registry, T* handle) const {
    if (!registry.contains(handle))
      violate("a handle that is not alive", CUDA_ERROR_INVALID_HANDLE);
    return handle;
  }

  /// For calls that make pinned memory.
  void note_pinning() const;
  /// For calls that another thread's graph capture forbids, unless this thread is exempt.
  void unsafe_during_capture() const;
  /// For calls that no thread may make on a stream or an event of `capture`, unless that is null.
  void illegal_in(const std::shared_ptr<Capture>& capture,
                  CUresult result = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) const;
  /// For calls that wait for the context's running work, which no thread of peerlane's may make.
  /// Meanwhile they keep other threads out of most calls.
  void synchronise(CUcontext context, bool blocks_others = true);

  Machine& m = machine();
  Lock lock{m.mutex};

 private:
  const char* name_;
};

template <class T>
T* create(Registry<T>& registry) {
  auto object = std::make_unique<T>();
  return registry.emplace(object.get(), std::move(object)).first->first;
}

inline CUcontext without_green(CUcontext context) {
  return context != nullptr && context->primary != nullptr ? context->primary : context;
}

inline void check_health(CUcontext context) {
  if (context->fault != CUDA_SUCCESS) throw Refusal{context->fault};
}

/// The thread's stack of current contexts, and its capture mode.
std::vector<CUcontext>& context_stack();
CUstreamCaptureMode& capture_mode();

// contexts.cpp
int architecture_of(int gpu);
/// The number that all processes know the GPU by.
int card_of(int gpu);

// captures.cpp
/// The thread that calls the destructors of user objects has this name.
inline constexpr const char* destructor_thread_name = "sim-destructors";
/// Makes the step a node, for a stream that is being captured.
void capture_step(CUstream stream, Step step);
/// For a wait of which the stream or the event is captured.
void capture_wait(const Call& call, CUstream stream, CUevent event);

// executor.cpp
CUstream create_stream(CUcontext context);
/// Blocks, as the real driver does, while the stream is full. One that is being captured gets a
/// node instead.
void enqueue(Call& call, CUstream stream, Step step);

// memory.cpp
/// Refuses unless the GPU has so many bytes free. A mapping keeps its bytes from being so.
void require_room(int gpu, std::uint64_t bytes);
/// The allocation that holds `address`, or null.
const Allocation* allocation_at(peerlane::Address address);
/// Whether the kernels and copies of `context` may touch all of `extent`.
bool reachable(CUcontext context, peerlane::Extent extent);
/// Whether what `context` writes to `address`, or reads there, is lost.
bool link_is_broken(CUcontext context, peerlane::Address address);

// ipc_handles.cpp
/// For plain memory that is about to be freed.
void check_not_borrowed(const Call& call, const Allocation& memory);

// kernels.cpp
/// A function that is loaded in the current context.
CUfunc_st& own(const Call& call, CUfunction function);
/// Whether any context has it loaded.
bool is_loaded(CUfunction function);
/// Checks a launch, and takes its arguments.
Step launch_step(const Call& call, const CUDA_KERNEL_NODE_PARAMS& launch);

// entry_points.cpp
struct EntryPoint {
  const char* name;
  int version;
  void* address;
};
using EntryPoints = std::vector<EntryPoint>;
EntryPoints context_entry_points();
EntryPoints stream_entry_points();
EntryPoints memory_entry_points();
EntryPoints vmm_entry_points();
EntryPoints ipc_entry_points();
EntryPoints copy_entry_points();
EntryPoints kernel_entry_points();
EntryPoints graph_entry_points();
EntryPoints capture_entry_points();
EntryPoints attribute_entry_points();
EntryPoints tensor_map_entry_points();

/// Turns `void body(Call&, Args...)` into a driver function.
template <const char* Name, auto Body>
struct Exported;
template <const char* Name, class... Args, void (*Body)(Call&, Args...)>
struct Exported<Name, Body> {
  static CUresult call(Args... args) {
    try {
      Call call(Name);
      Body(call, args...);
      return CUDA_SUCCESS;
    } catch (const Refusal& refusal) {
      return refusal.result;
    }
  }
};

}  // namespace sim

/// An `EntryPoint`, whose `body` is checked against the typedef of that version.
#define SIM_EXPORT(name, version, body)                                          \
  [] {                                                                           \
    static constexpr char text[] = #name; /* NOLINT(modernize-avoid-c-arrays) */ \
    const PFN_##name##_v##version function = ::sim::Exported<text, body>::call;  \
    return ::sim::EntryPoint{text, version, reinterpret_cast<void*>(function)};  \
  }()
