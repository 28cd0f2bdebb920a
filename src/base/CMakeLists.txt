peerlane_library(peerlane_base
  SOURCES completion.cpp failure.cpp files.cpp futex.cpp layout.cpp log.cpp shared_library.cpp thread.cpp
          worker.cpp
  USES spdlog::spdlog ${CMAKE_DL_LIBS})
