// The rules that every call obeys, and the tests' controls.
#include "tests/support/sim/machine.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>

#include "base/environment.hpp"

namespace sim {
namespace {

/// Calls whose failure a program cannot repair.
bool is_clean_up(std::string_view name) {
  constexpr std::array words{"Destroy", "Free",       "Unmap", "Unload",   "Release",
                             "Close",   "Unregister", "Pop",   "Exchange", "GetError"};
  return std::any_of(words.begin(), words.end(),
                     [&](const char* word) { return name.find(word) != std::string_view::npos; });
}

/// Calls that go on while another thread loads or frees. Those that a real driver lets pass beside
/// these are left out, since nothing documents them.
bool passes_blockers(std::string_view name) {
  constexpr std::array words{"cuCtx", "cuDevice", "Exchange", "GetError", "Synchronize"};
  return std::any_of(words.begin(), words.end(),
                     [&](const char* word) { return name.find(word) != std::string_view::npos; });
}

std::string thread_name() {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  return name.data();
}

}  // namespace

Machine::Machine() {
  if (const char* gpus = std::getenv("PEERLANE_SIM_GPUS")) config.gpus = std::atoi(gpus);
  for (const char card : peerlane::environment("PEERLANE_SIM_CARDS"))
    config.cards.push_back(card - '0');
  if (const char* queues = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS"))
    config.connections = std::atoi(queues);
  config.loads_block_others = peerlane::environment("PEERLANE_SIM_BLOCKING") == "1";
  if (!config.cards.empty()) config.gpus = static_cast<int>(config.cards.size());
}

// A program that only loads the driver has nobody to ask for violations.
Machine::~Machine() {
  destructors.reset();
  {
    const Lock lock(mutex);
    stopping = true;
  }
  work.notify_all();
  for (std::thread& worker : workers) worker.join();
  for (const std::string& violation : violations)
    std::fprintf(stderr, "sim: %s\n", violation.c_str());
  if (!violations.empty()) std::_Exit(1);
}

Machine& machine() {
  static Machine instance;
  return instance;
}

std::vector<CUcontext>& context_stack() {
  thread_local std::vector<CUcontext> stack;
  return stack;
}

CUstreamCaptureMode& capture_mode() {
  thread_local CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  return mode;
}

Call::Call(const char* name) : name_(name) {
  const std::string_view text = name;
  const auto counted = m.calls.find(text);
  ++(counted != m.calls.end() ? counted->second : m.calls[name]);
  if (!m.initialised && text != "cuInit" && !text.starts_with("cuGetError")) {
    violate("a call before cuInit", CUDA_ERROR_NOT_INITIALIZED);
  }
  thread_local const std::string caller = thread_name();
  // The last holder of an event destroys it, on whichever thread that is.
  if ((caller == "pl-poller" || caller == "pl-replays" || caller.starts_with("pl-net")) &&
      text != "cuEventDestroy" && !passes_blockers(text))
    m.violations.push_back(std::string(name) + ": a call on the thread " + caller);
  if (caller == destructor_thread_name)
    m.violations.push_back(std::string(name) + ": a call in a user object's destructor");
  if (auto& [skip, action] = m.interruption; action && !passes_blockers(text) && skip-- == 0) {
    const std::function<void()> once = std::exchange(action, {});
    lock.unlock();
    once();
    lock.lock();
  }
  if (m.config.loads_block_others && !context_stack().empty() && !passes_blockers(text)) {
    m.progress.wait(lock, [&, current = context_stack().back()] {
      return !m.contexts.contains(current) || without_green(current)->blockers == 0;
    });
  }
  auto& injection = m.injection;
  if (injection.count == 0) return;
  if (injection.name.empty() ? is_clean_up(text) : injection.name != text) return;
  if (injection.skip > 0) {
    --injection.skip;
    return;
  }
  --injection.count;
  injection.failed = name;
  throw Refusal{injection.error};
}

void Call::violate(const std::string& rule, CUresult result) const {
  m.violations.push_back(std::string(name_) + ": " + rule);
  throw Refusal{result};
}

CUcontext Call::context() const {
  if (context_stack().empty()) violate("no context is current", CUDA_ERROR_INVALID_CONTEXT);
  check_health(live(m.contexts, context_stack().back()));
  return context_stack().back();
}

CUstream Call::stream(CUstream handle) const {
  const bool is_default =
      handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
  return is_default ? context()->default_stream : live(m.streams, handle);
}

CUstream Call::own_stream(CUstream handle) const {
  CUstream found = stream(handle);
  if (found->context != context())
    violate("a stream of another context", CUDA_ERROR_INVALID_HANDLE);
  if (found->capture && found->capture->is_invalidated)
    throw Refusal{CUDA_ERROR_STREAM_CAPTURE_INVALIDATED};
  return found;
}

void Call::note_pinning() const {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::set<int>& cpus = m.cpus_of_pinning.emplace_back();
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(static_cast<std::size_t>(cpu), &allowed)) cpus.insert(cpu);
  }
}

void Call::unsafe_during_capture() const {
  if (capture_mode() == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (const auto& [handle, stream] : m.streams) {
    const std::shared_ptr<Capture>& capture = stream->capture;
    if (!capture || capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
    if (capture->thread == std::this_thread::get_id() ||
        (capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
         capture_mode() == CU_STREAM_CAPTURE_MODE_GLOBAL))
      illegal_in(capture);
  }
}

void Call::illegal_in(const std::shared_ptr<Capture>& capture, CUresult result) const {
  if (!capture) return;
  capture->is_invalidated = true;
  violate("it spoiled a graph capture", result);
}

void Call::synchronise(CUcontext context, bool blocks_others) {
  unsafe_during_capture();
  const std::string caller = thread_name();
  for (const char* own : {"pl-device", "pl-pool", "pl-ipc", "pl-staging"}) {
    if (caller.starts_with(own)) violate("the thread " + caller + " waited for running kernels");
  }
  without_green(context)->blockers += blocks_others ? 1 : 0;
  const std::uint64_t now = m.next_number;
  m.progress.wait(lock, [&] {
    return std::none_of(m.streams.begin(), m.streams.end(), [&](const auto& entry) {
      const CUstream_st& stream = *entry.second;
      return stream.context == context && !stream.steps.empty() &&
             stream.steps.front().number < now;
    });
  });
  without_green(context)->blockers -= blocks_others ? 1 : 0;
  m.progress.notify_all();
}

void reset(const Config& config) {
  const std::size_t objects = live_objects();
  Machine& m = machine();
  const Lock lock(m.mutex);
  if (objects > 0 || !m.contexts.empty()) {
    m.violations.push_back("leaked: " + std::to_string(m.contexts.size()) + " contexts and " +
                           std::to_string(objects) + " objects");
  }
  m.config = config;
  m.random.seed(config.seed);
  m.calls.clear();
  m.cpus_of_pinning.clear();
  m.injection = {};
}

std::vector<std::string> take_violations() {
  const Lock lock(machine().mutex);
  return std::exchange(machine().violations, {});
}

void fail_calls(const std::string& name, std::uint64_t skip, int error, std::uint64_t count) {
  const Lock lock(machine().mutex);
  machine().injection = {name, skip, count, static_cast<CUresult>(error), {}};
}

void mend() {
  const Lock lock(machine().mutex);
  machine().injection.count = 0;
}

void interrupt_call(std::uint64_t skip, std::function<void()> action) {
  const Lock lock(machine().mutex);
  machine().interruption = {skip, std::move(action)};
}

bool cancel_interruption() {
  const Lock lock(machine().mutex);
  return std::exchange(machine().interruption.action, {}) != nullptr;
}

void end_hangs() {
  Machine& m = machine();
  const Lock lock(m.mutex);
  *std::exchange(m.hangs_ended, std::make_shared<bool>(false)) = true;
  m.work.notify_all();
}

std::string failed_call() {
  const Lock lock(machine().mutex);
  return machine().injection.failed;
}

std::vector<std::set<int>> cpus_of_pinning() {
  const Lock lock(machine().mutex);
  return machine().cpus_of_pinning;
}

std::uint64_t largest_grid() { return call_count("blocks"); }

std::uint64_t call_count(const std::string& name) {
  const Lock lock(machine().mutex);
  return machine().calls[name];
}

int live_contexts(int gpu) {
  Machine& m = machine();
  const Lock lock(m.mutex);
  return static_cast<int>(
      std::count_if(m.contexts.begin(), m.contexts.end(),
                    [&](const auto& entry) { return entry.second->gpu == gpu; }));
}

std::size_t live_objects() {
  Machine& m = machine();
  const Lock lock(m.mutex);
  return m.streams.size() - m.contexts.size() + m.events.size() + m.modules.size() +
         m.graphs.size() + m.executables.size() + m.user_objects.size() + m.allocations.size() +
         m.physical.size() + m.reservations.size();
}

}  // namespace sim
