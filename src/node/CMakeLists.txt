if(NOT PEERLANE_TOOLS AND NOT PEERLANE_TESTS)
  return()
endif()

find_package(nlohmann_json REQUIRED)
peerlane_library(peerlane_node
  SOURCES accounts.cpp handle_table.cpp response_writer.cpp session.cpp kernel_requests.cpp
          memory_requests.cpp one_sided_requests.cpp plan_requests.cpp transfer_requests.cpp spaces.cpp node.cpp
          config.cpp document.cpp metrics.cpp status.cpp http.cpp
  USES peerlane nlohmann_json::nlohmann_json)
