// Stream capture, and the user objects of graphs.
#include "tests/support/sim/machine.hpp"

namespace sim {
namespace {

CUstreamCaptureStatus status_of(CUstream stream) {
  if (!stream->capture) return CU_STREAM_CAPTURE_STATUS_NONE;
  return stream->capture->is_invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                         : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

void is_capturing(Call& call, CUstream stream, CUstreamCaptureStatus* status) {
  *status = status_of(call.stream(stream));
}

// NOLINTBEGIN(readability-non-const-parameter): the driver's signature
void capture_info(Call& call, CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                  CUgraph* graph, const CUgraphNode** nodes, std::size_t* count) {
  if (nodes != nullptr || count != nullptr) call.violate("dependencies, which are not simulated");
  CUstream stream = call.stream(handle);
  if ((*status = status_of(stream)) != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
  *id = stream->capture->id;
  *graph = stream->capture->graph;
}
// NOLINTEND(readability-non-const-parameter)

void begin_capture(Call& call, CUstream handle, CUstreamCaptureMode mode) {
  CUstream stream = call.own_stream(handle);
  if (stream->capture || stream == stream->context->default_stream)
    call.violate("a stream that cannot begin a capture", CUDA_ERROR_ILLEGAL_STATE);
  stream->capture = std::make_shared<Capture>(Capture{call.m.next_number++, create(call.m.graphs),
                                                      stream, mode, std::this_thread::get_id()});
}

/// Whether `last`, and what those follow, are all of its nodes.
bool is_joined(const CUgraph_st& graph, Nodes last) {
  for (std::size_t node = graph.nodes.size(); node-- > 0;) {
    if (last.erase(node) == 0) return false;
    last.insert(graph.nodes[node].after.begin(), graph.nodes[node].after.end());
  }
  return true;
}

void end_capture(Call& call, CUstream handle, CUgraph* graph) {
  CUstream origin = call.stream(handle);
  const std::shared_ptr<Capture> capture = origin->capture;
  if (!capture || capture->origin != origin)
    call.violate("a stream that has begun no capture", CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  const bool has_joined = is_joined(*capture->graph, origin->captured);
  for (const auto& [each, stream] : call.m.streams) {
    if (stream->capture != capture) continue;
    stream->capture.reset();
    stream->captured.clear();
  }
  *graph = std::exchange(capture->graph, nullptr);
  if (has_joined && !capture->is_invalidated) return;
  call.m.graphs.erase(std::exchange(*graph, nullptr));
  throw Refusal{capture->is_invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                                        : CUDA_ERROR_STREAM_CAPTURE_UNJOINED};
}

void new_user_object(Call& call, CUuserObject* object, void* data, CUhostFn destroy,
                     unsigned references, unsigned flags) {
  if (references != 1 || flags != CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    call.violate("a user object of a kind that is not simulated");
  if (!call.m.destructors) call.m.destructors.emplace(destructor_thread_name);
  *object = create(call.m.user_objects);
  // It counts as alive until its destructor has returned.
  (*object)->reference = {*object, [&m = call.m, data, destroy](CUuserObject ended) {
                            if (!m.destructors) return;  // The process is exiting.
                            m.destructors->post([&m, data, destroy, ended] {
                              destroy(data);
                              const Lock lock(m.mutex);
                              m.user_objects.erase(ended);
                            });
                          }};
}

std::shared_ptr<void> take_reference(const Call& call, CUuserObject object, unsigned count) {
  if (count != 1 || !call.live(call.m.user_objects, object)->reference)
    call.violate("a reference that the caller does not have");
  return std::move(object->reference);
}

void release_user_object(Call& call, CUuserObject object, unsigned count) {
  take_reference(call, object, count);
}

void retain_user_object(Call& call, CUgraph graph, CUuserObject object, unsigned count,
                        unsigned flags) {
  if (flags != CU_GRAPH_USER_OBJECT_MOVE) call.violate("flags that are not simulated");
  call.live(call.m.graphs, graph)->user_objects.push_back(take_reference(call, object, count));
}

}  // namespace

void capture_step(CUstream stream, Step step) {
  auto& nodes = stream->capture->graph->nodes;
  nodes.push_back({std::move(step), std::exchange(stream->captured, {nodes.size()})});
}

void capture_wait(const Call& call, CUstream stream, CUevent event) {
  const std::shared_ptr<Capture>& capture = call.live(call.m.events, event)->capture;
  if (!capture) call.illegal_in(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  if (capture->graph == nullptr)
    call.violate("an event of a capture that has ended", CUDA_ERROR_CAPTURED_EVENT);
  if (stream->capture != capture) call.illegal_in(stream->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
  stream->capture = capture;
  stream->captured.insert(event->captured.begin(), event->captured.end());
}

EntryPoints capture_entry_points() {
  return {SIM_EXPORT(cuStreamIsCapturing, 10000, is_capturing),
          SIM_EXPORT(cuStreamGetCaptureInfo, 11030, capture_info),
          SIM_EXPORT(cuStreamBeginCapture, 10010, begin_capture),
          SIM_EXPORT(cuStreamEndCapture, 10000, end_capture),
          SIM_EXPORT(cuUserObjectCreate, 11030, new_user_object),
          SIM_EXPORT(cuUserObjectRelease, 11030, release_user_object),
          SIM_EXPORT(cuGraphRetainUserObject, 11030, retain_user_object)};
}

}  // namespace sim
