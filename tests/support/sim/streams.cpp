// Streams and events.
#include <atomic>

#include "tests/support/sim/machine.hpp"

namespace sim {
namespace {

void new_stream(Call& call, CUstream* stream, unsigned flags) {
  if (flags != CU_STREAM_NON_BLOCKING) call.violate("a stream that synchronises with stream 0");
  *stream = create_stream(call.context());
}

void new_urgent_stream(Call& call, CUstream* stream, unsigned flags, int /*priority*/) {
  new_stream(call, stream, flags);
}

void check_word(const Call& call, CUstream stream, CUdeviceptr word) {
  if (word % 4 != 0 || !reachable(stream->context, {word, word + 4}))
    call.violate("a word that the stream cannot reach");
}

void wait_value(Call& call, CUstream handle, CUdeviceptr word, cuuint32_t value, unsigned flags) {
  CUstream stream = call.own_stream(handle);
  check_word(call, stream, word);
  if (flags != CU_STREAM_WAIT_VALUE_GEQ || !allocation_at(word)->is_on_host())
    call.violate("a wait that the host cannot end");
  enqueue(call, stream, {.word = word, .awaited = value});
}

void write_value(Call& call, CUstream handle, CUdeviceptr word, cuuint32_t value,
                 unsigned /*flags*/) {
  CUstream stream = call.own_stream(handle);
  check_word(call, stream, word);
  enqueue(call, stream, {.work = [word, value] {
            std::atomic_ref(*static_cast<std::uint32_t*>(peerlane::pointer_to(word))) = value;
            return CUDA_SUCCESS;
          }});
}

void drain(Call& call, CUstream stream) {
  call.illegal_in(stream->capture);
  call.m.progress.wait(call.lock, [&] { return stream->steps.empty(); });
}

void destroy_stream(Call& call, CUstream stream) {
  drain(call, call.live(call.m.streams, stream));
  call.m.streams.erase(stream);
}

void query_stream(Call& call, CUstream handle) {
  call.unsafe_during_capture();
  CUstream stream = call.stream(handle);
  call.illegal_in(stream->capture);
  check_health(stream->context);
  if (!stream->steps.empty()) throw Refusal{CUDA_ERROR_NOT_READY};
}

void synchronise_stream(Call& call, CUstream handle) {
  call.unsafe_during_capture();
  CUstream stream = call.stream(handle);
  drain(call, stream);
  check_health(stream->context);
}

void stream_context(Call& call, CUstream stream, CUcontext* context) {
  *context = call.stream(stream)->context;
}

void stream_id(Call& call, CUstream stream, unsigned long long* id) {
  call.illegal_in(call.stream(stream)->capture);
  *id = call.stream(stream)->id;
}

void new_event(Call& call, CUevent* event, unsigned flags) {
  CUcontext context = call.context();
  *event = create(call.m.events);
  (*event)->context = context;
  if ((flags & CU_EVENT_DISABLE_TIMING) == 0) (*event)->time = std::make_shared<peerlane::Time>();
}

void destroy_event(Call& call, CUevent event) {
  call.m.events.erase(call.live(call.m.events, event));
}

void record(Call& call, CUevent event, CUstream handle) {
  CUstream stream = call.own_stream(handle);
  if (call.live(call.m.events, event)->context != stream->context) {
    call.violate("an event of another context", CUDA_ERROR_INVALID_HANDLE);
  }
  event->capture = stream->capture;
  event->captured = stream->captured;
  if (event->capture) return;
  event->recorded = std::make_shared<bool>(false);
  Step step{.signal = event->recorded};
  if (event->time && !call.m.config.peer_speeds.empty()) {
    *event->time = peerlane::Time(stream->made_up_time);
  } else if (event->time) {
    step.work = [time = event->time] {
      *time = peerlane::Clock::now();
      return CUDA_SUCCESS;
    };
  }
  enqueue(call, stream, std::move(step));
}

/// The latest record, which is what a wait or a query binds to.
Mark latest_record(const Call& call, CUevent event) {
  call.illegal_in(call.live(call.m.events, event)->capture, CUDA_ERROR_CAPTURED_EVENT);
  if (!event->recorded) call.violate("an event that was never recorded");
  return event->recorded;
}

void wait_event(Call& call, CUstream handle, CUevent event, unsigned /*flags*/) {
  CUstream stream = call.own_stream(handle);
  if (stream->capture || call.live(call.m.events, event)->capture)
    return capture_wait(call, stream, event);
  enqueue(call, stream, {.wait = latest_record(call, event)});
}

void query_event(Call& call, CUevent event) {
  call.unsafe_during_capture();
  const Mark mark = latest_record(call, event);
  check_health(event->context);
  if (!*mark) throw Refusal{CUDA_ERROR_NOT_READY};
}

void elapsed_time(Call& call, float* milliseconds, CUevent start, CUevent end) {
  for (CUevent event : {start, end}) {
    if (!*latest_record(call, event) || !event->time)
      call.violate("an event that has no time", CUDA_ERROR_NOT_READY);
  }
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
}

void synchronise_event(Call& call, CUevent event) {
  call.unsafe_during_capture();
  const Mark mark = latest_record(call, event);
  call.m.progress.wait(call.lock, [&] { return *mark || event->context->fault != CUDA_SUCCESS; });
  check_health(event->context);
}

}  // namespace

EntryPoints stream_entry_points() {
  return {SIM_EXPORT(cuStreamCreate, 2000, new_stream),
          SIM_EXPORT(cuStreamCreateWithPriority, 5050, new_urgent_stream),
          SIM_EXPORT(cuStreamWaitValue32, 11070, wait_value),
          SIM_EXPORT(cuStreamWriteValue32, 11070, write_value),
          SIM_EXPORT(cuStreamDestroy, 4000, destroy_stream),
          SIM_EXPORT(cuStreamQuery, 2000, query_stream),
          SIM_EXPORT(cuStreamSynchronize, 2000, synchronise_stream),
          SIM_EXPORT(cuStreamGetCtx, 9020, stream_context),
          SIM_EXPORT(cuStreamGetId, 12000, stream_id),
          SIM_EXPORT(cuStreamWaitEvent, 3020, wait_event),
          SIM_EXPORT(cuEventCreate, 2000, new_event),
          SIM_EXPORT(cuEventDestroy, 4000, destroy_event),
          SIM_EXPORT(cuEventRecord, 2000, record),
          SIM_EXPORT(cuEventQuery, 2000, query_event),
          SIM_EXPORT(cuEventElapsedTime, 2000, elapsed_time),
          SIM_EXPORT(cuEventSynchronize, 2000, synchronise_event)};
}

}  // namespace sim
