peerlane_engine_sources(copies coordinator.cpp matcher.cpp probe.cpp route_table.cpp
  transports/staged/stager.cpp)
peerlane_engine_sources(peer peer/connecting.cpp peer/connection.cpp peer/connection_in.cpp
  peer/liveness.cpp peer/peers.cpp peer/pending_connection.cpp peer/receives.cpp
  peer/route_choice.cpp peer/sends.cpp peer/session.cpp)
peerlane_engine_sources(transports transports/ipc/exporter.cpp transports/ipc/imports.cpp
  transports/ipc/layout.cpp transports/ipc/link.cpp transports/ipc/puller.cpp
  transports/ipc/threads.cpp transports/ucx/link.cpp)
