peerlane_engine_sources(copies coordinator.cpp matcher.cpp probe.cpp route_choice.cpp route_table.cpp
  transports/staged/stager.cpp)
peerlane_engine_sources(peer peer/channel_poller.cpp peer/connection.cpp peer/connector.cpp
  peer/liveness.cpp peer/peer.cpp peer/peer_context.cpp peer/peers.cpp peer/pending_connection.cpp
  peer/receives.cpp peer/sends.cpp peer/session.cpp)
peerlane_engine_sources(transports transports/chunk_pipeline.cpp transports/ipc/exporter.cpp
  transports/ipc/imports.cpp transports/ipc/layout.cpp transports/ipc/puller.cpp
  transports/transports.cpp transports/ucx/transport.cpp)
