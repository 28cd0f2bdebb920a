peerlane_library(peerlane_transfer
  SOURCES coordinator.cpp matcher.cpp routes/probe.cpp routes/route_table.cpp routes/stager.cpp
  USES peerlane_memory peerlane_backend)
