peerlane_engine_sources(hot access_table.cpp admission.cpp cycle.cpp graph.cpp issuer.cpp
  journal.cpp lanes.cpp operation_store.cpp operations.cpp pending.cpp placement.cpp regions.cpp
  remote.cpp remote_operation.cpp run_table.cpp scheduler.cpp server.cpp stopping.cpp)
