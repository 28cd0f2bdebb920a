include(${CMAKE_CURRENT_LIST_DIR}/peerlaneTargets.cmake)
