peerlane_library(peerlane_transfer
  SOURCES coordinator.cpp copier.cpp matcher.cpp planner.cpp routes/probe.cpp routes/route_table.cpp
          routes/stager.cpp view_tables.cpp
          peers/connecting.cpp peers/connection.cpp peers/connection_in.cpp peers/greeting.cpp
          peers/peers.cpp peers/session.cpp
  USES peerlane_net peerlane_kernels peerlane_memory peerlane_backend)
