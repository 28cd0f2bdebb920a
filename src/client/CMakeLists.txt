peerlane_library(peerlane_client
  SOURCES dial.cpp launches.cpp ledger.cpp link.cpp remote_memory.cpp remote_service.cpp request.cpp
  USES peerlane_net peerlane_base)
