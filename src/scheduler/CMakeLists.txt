peerlane_engine_sources(hot access_table.cpp admission.cpp cycle.cpp graph.cpp journal.cpp lanes.cpp
  operation.cpp placement.cpp regions.cpp run_table.cpp scheduler.cpp)
peerlane_engine_sources(plans group.cpp prospects.cpp)
