peerlane_library(peerlane_transfer
  SOURCES coordinator.cpp copier.cpp copy_queue.cpp matcher.cpp planner.cpp routes/probe.cpp routes/route_table.cpp
          routes/stager.cpp view_tables.cpp
          peers/connecting.cpp peers/connection.cpp peers/connection_in.cpp peers/greeting.cpp
          peers/liveness.cpp peers/passage.cpp peers/peers.cpp peers/receives.cpp peers/sends.cpp
          peers/session.cpp peers/ucx_link.cpp
          peers/ipc/exporter.cpp peers/ipc/imports.cpp peers/ipc/layout.cpp peers/ipc/link.cpp
          peers/ipc/puller.cpp peers/ipc/threads.cpp
  USES peerlane_net peerlane_kernels peerlane_memory peerlane_backend)
