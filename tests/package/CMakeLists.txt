# A user's project. tools/check-package builds it outside the checkout.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

function(settings result)
  get_directory_property(options COMPILE_OPTIONS)
  set(${result} "${CMAKE_CXX_FLAGS} ${CMAKE_CXX_STANDARD} ${CMAKE_BUILD_TYPE} ${options}" PARENT_SCOPE)
endfunction()

settings(before)
if(REPOSITORY)
  include(FetchContent)
  FetchContent_Declare(peerlane GIT_REPOSITORY ${REPOSITORY} GIT_TAG ${COMMIT}
    SOURCE_DIR ${CLONE} BINARY_DIR ${CLONE}/build PATCH_COMMAND mkdir -p build)
  FetchContent_MakeAvailable(peerlane)
else()
  find_package(peerlane 0.1 REQUIRED)
endif()
settings(after)
if(NOT before STREQUAL after OR TARGET unit OR TARGET peerlane_program)
  message(FATAL_ERROR "peerlane changed this project's settings, or added its tests or tools")
endif()

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE peerlane::peerlane)
