peerlane_library(peerlane_transfer
  SOURCES coordinator.cpp copier.cpp matcher.cpp planner.cpp routes/probe.cpp routes/route_table.cpp
          routes/stager.cpp view_tables.cpp
  USES peerlane_kernels peerlane_memory peerlane_backend)
