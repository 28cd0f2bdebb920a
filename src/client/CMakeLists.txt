peerlane_library(peerlane_client
  SOURCES bodies.cpp dial.cpp launches.cpp request_table.cpp link.cpp remote_memory.cpp remote_plan.cpp
          remote_service.cpp request.cpp
  USES peerlane_engine peerlane_net peerlane_views peerlane_base)
