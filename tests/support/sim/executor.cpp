// Runs the streams' steps, one at a time, in an order that the seed decides.
#include <pthread.h>

#include <algorithm>
#include <atomic>

#include "base/thread.hpp"
#include "tests/support/sim/machine.hpp"

namespace sim {
namespace {

using namespace std::chrono_literals;

/// A step that lasts longer, as a spinning kernel does, no longer keeps the other streams waiting.
constexpr auto turn = 2ms;
constexpr std::size_t stream_depth = 1024;
constexpr const char* idle_thread_name = "sim-gpu";

bool shares_queue_with_older_step(const Machine& m, const CUstream_st& stream) {
  const auto queues = static_cast<std::uint64_t>(m.config.connections);
  return queues != 0 && std::any_of(m.streams.begin(), m.streams.end(), [&](const auto& entry) {
           const CUstream_st& other = *entry.second;
           const std::size_t started = other.running ? 1 : 0;
           return other.context == stream.context && other.id % queues == stream.id % queues &&
                  other.steps.size() > started &&
                  other.steps[started].number < stream.steps.front().number;
         });
}

bool must_wait(const CUstream_st& stream) {
  const Step& step = stream.steps.front();
  if (step.word == 0 || stream.context->fault != CUDA_SUCCESS) return step.wait && !*step.wait;
  const std::uint32_t word =
      std::atomic_ref(*static_cast<std::uint32_t*>(peerlane::pointer_to(step.word)));
  return static_cast<std::int32_t>(word - step.awaited) < 0;
}

bool waits_for_word(const Machine& m) {
  return std::ranges::any_of(m.streams, [](const auto& entry) {
    return !entry.second->steps.empty() && entry.second->steps.front().word != 0;
  });
}

std::vector<CUstream> runnable_streams(const Machine& m) {
  std::vector<CUstream> found;
  for (const auto& [handle, stream] : m.streams) {
    if (stream->running || stream->steps.empty()) continue;
    if (!must_wait(*stream) && !shares_queue_with_older_step(m, *stream)) found.push_back(handle);
  }
  std::sort(found.begin(), found.end(), [](CUstream a, CUstream b) { return a->id < b->id; });
  return found;
}

void serve(Machine& m);

void keep_a_worker_idle(Machine& m) {
  if (m.busy_workers < m.workers.size()) return;
  m.workers.push_back(peerlane::start_thread(idle_thread_name, [&m] { serve(m); }));
}

void run_step(Machine& m, Lock& lock, CUstream_st& stream) {
  // After a fault nothing runs, but the streams drain, which lets other contexts' waits go on.
  if (const auto work = std::move(stream.steps.front().work);
      work && stream.context->fault == CUDA_SUCCESS) {
    stream.running = true;
    ++m.busy_workers;
    keep_a_worker_idle(m);
    const peerlane::Time own_turn = m.turn_ends = peerlane::Clock::now() + turn;
    m.work.notify_one();
    lock.unlock();
    pthread_setname_np(pthread_self(), busy_thread_name);
    const CUresult result = work();
    pthread_setname_np(pthread_self(), idle_thread_name);
    lock.lock();
    if (m.turn_ends == own_turn) m.turn_ends = {};
    --m.busy_workers;
    stream.running = false;
    if (stream.context->fault == CUDA_SUCCESS) stream.context->fault = result;
  }
  if (const Mark& signal = stream.steps.front().signal) *signal = true;
  stream.steps.pop_front();
  m.progress.notify_all();
}

void serve(Machine& m) {
  Lock lock(m.mutex);
  while (!m.stopping) {
    const std::vector<CUstream> runnable = runnable_streams(m);
    if (runnable.empty()) {
      // A store of the host's rings no bell.
      waits_for_word(m) ? void(m.work.wait_for(lock, 100us)) : m.work.wait(lock);
    } else if (const peerlane::Time until = m.turn_ends; peerlane::Clock::now() < until) {
      m.work.wait_until(lock, until);
    } else if (m.random() % 16 == 0) {
      // A pause lets work pile up in several streams, so that there is an order to get wrong.
      m.turn_ends = peerlane::Clock::now() + 100us;
    } else {
      run_step(m, lock, *runnable[m.random() % runnable.size()]);
    }
  }
}

}  // namespace

CUstream create_stream(CUcontext context) {
  CUstream stream = create(machine().streams);
  stream->context = context;
  stream->id = machine().next_number++;
  return stream;
}

void enqueue(Call& call, CUstream stream, Step step) {
  if (stream->capture) return capture_step(stream, std::move(step));
  Machine& m = call.m;
  m.progress.wait(call.lock, [&] { return stream->steps.size() < stream_depth; });
  step.number = m.next_number++;
  stream->steps.push_back(std::move(step));
  keep_a_worker_idle(m);
  m.work.notify_one();
}

}  // namespace sim
