peerlane_engine_sources(copies coordinator.cpp matcher.cpp probe.cpp route_choice.cpp route_table.cpp
  transports/staged/stager.cpp)
peerlane_engine_sources(peer peer/poller.cpp peer/connection.cpp peer/connector.cpp
  peer/control_writer.cpp peer/data_sockets.cpp
  peer/liveness.cpp peer/peer.cpp peer/peer_context.cpp peer/peer_transfer.cpp peer/peers.cpp peer/pending_connection.cpp
  peer/receives.cpp peer/sends.cpp peer/session.cpp peer/watchers.cpp peer/accesses.cpp peer/batches.cpp peer/exposures.cpp
  peer/inbox.cpp peer/layout.cpp peer/messages.cpp peer/serving.cpp peer/negotiation.cpp)
peerlane_engine_sources(transports transports/ipc/claims.cpp transports/ipc/context.cpp
  transports/ipc/early_side.cpp transports/ipc/exporter.cpp transports/ipc/imports.cpp
  transports/ipc/late_side.cpp transports/ipc/loans.cpp
  transports/ipc/grants.cpp transports/ipc/mapped_accesses.cpp transports/ipc/place.cpp
  transports/ipc/neighbour.cpp transports/ipc/peer_probe.cpp transports/ipc/relays.cpp
  transports/ipc/transport.cpp transports/tcp/transport.cpp
  transports/chunk_pipeline.cpp transports/stage.cpp transports/staging.cpp
  transports/transports.cpp)
peerlane_engine_sources(capture transports/ipc/bindings.cpp)
peerlane_engine_sources(ucx transports/ucx/adapters.cpp transports/ucx/context.cpp
  transports/ucx/gpu_direct.cpp transports/ucx/lender.cpp transports/ucx/path.cpp
  transports/ucx/place.cpp transports/ucx/reader.cpp transports/ucx/regions.cpp
  transports/ucx/transport.cpp)
