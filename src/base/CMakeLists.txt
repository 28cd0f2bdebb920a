peerlane_library(peerlane_base
  SOURCES completion.cpp failure.cpp files.cpp futex.cpp line_writer.cpp log.cpp names.cpp
          shared_library.cpp shared_memory.cpp thread.cpp topology.cpp units.cpp worker.cpp
  USES spdlog::spdlog ${CMAKE_DL_LIBS})
