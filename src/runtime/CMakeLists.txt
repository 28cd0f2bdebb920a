peerlane_engine_sources(hot launch_calls.cpp local_memory.cpp
  local_service.cpp memory_calls.cpp memory_operations.cpp peer_operation.cpp pending.cpp rank_calls.cpp
  stream_waits.cpp streaming_read_operation.cpp streaming_write.cpp transfer_operation.cpp
  transfer_stops.cpp transfers.cpp)
peerlane_engine_sources(peer local_access.cpp one_sided_calls.cpp)
peerlane_engine_sources(capture capture_calls.cpp captured_graph.cpp captured_graphs.cpp
  captured_pairs.cpp)
peerlane_engine_sources(plans access_summary.cpp call.cpp fused_part.cpp local_plan.cpp plan_batches.cpp
  plan_drafts.cpp plan_layout.cpp)
peerlane_engine_sources(reports status_report.cpp timeline.cpp timeline_file.cpp)
