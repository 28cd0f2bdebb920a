if(NOT PEERLANE_TOOLS AND NOT PEERLANE_TESTS)
  return()
endif()

find_package(nlohmann_json REQUIRED)
peerlane_library(peerlane_node
  SOURCES accounts.cpp handle_table.cpp response_writer.cpp session.cpp session_kernels.cpp session_memory.cpp
          session_transfers.cpp spaces.cpp node.cpp
          config.cpp document.cpp metrics.cpp status.cpp http.cpp
  USES peerlane nlohmann_json::nlohmann_json)
