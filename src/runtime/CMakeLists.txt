peerlane_library(peerlane_runtime
  SOURCES access_table.cpp admission.cpp cycle.cpp graph.cpp journal.cpp lanes.cpp local_memory.cpp
          local_service.cpp
          operation_store.cpp operations.cpp pending.cpp placement.cpp regions.cpp scheduler.cpp
          server.cpp
  USES peerlane_transfer peerlane_kernels peerlane_jit peerlane_memory)
