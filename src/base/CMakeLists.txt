peerlane_library(peerlane_base
  SOURCES area.cpp completion.cpp failure.cpp files.cpp footprint.cpp futex.cpp line_writer.cpp
          log.cpp manifest.cpp names.cpp selection.cpp shared_library.cpp shared_memory.cpp thread.cpp
          units.cpp views.cpp worker.cpp
  USES spdlog::spdlog ${CMAKE_DL_LIBS})
