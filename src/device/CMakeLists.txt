# This folder, transfer, src/scheduler and src/runtime make one library.
peerlane_library(peerlane_engine USES peerlane_net peerlane_kernels peerlane_jit peerlane_memory)
set_target_properties(peerlane_engine PROPERTIES UNITY_BUILD_MODE GROUP)

peerlane_engine_sources(hot device_server.cpp fence_watcher.cpp issuer.cpp launcher.cpp)
peerlane_engine_sources(copies copier.cpp planner.cpp round.cpp route_copies.cpp step_queue.cpp steps.cpp stream_words.cpp
  caller_streams.cpp view_tables.cpp zeroer.cpp)
peerlane_engine_sources(capture captured_half.cpp)
peerlane_engine_sources(plans sequence.cpp)
