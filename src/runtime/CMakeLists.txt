peerlane_library(peerlane_runtime
  SOURCES access_table.cpp admission.cpp copy_calls.cpp cycle.cpp graph.cpp issuer.cpp journal.cpp
          lanes.cpp launch_calls.cpp launch_operations.cpp local_memory.cpp local_service.cpp
          operation_store.cpp operations.cpp pending.cpp placement.cpp regions.cpp remote.cpp
          remote_operation.cpp run_table.cpp scheduler.cpp server.cpp stopping.cpp
          streaming_write.cpp tap_operation.cpp watches.cpp zeroer.cpp
  USES peerlane_transfer peerlane_kernels peerlane_jit peerlane_memory)
# A call passes through most of these files, and in one unit they inline into each other.
set_target_properties(peerlane_runtime PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
