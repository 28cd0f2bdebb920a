peerlane_library(peerlane_net
  SOURCES address.cpp byte_stream.cpp channel.cpp crypto.cpp handshake.cpp network.cpp pipe.cpp
          side_socket.cpp socket.cpp socket_file.cpp uninherited.cpp
  USES peerlane_base OpenSSL::SSL OpenSSL::Crypto)

# Only UCX's headers are needed to build: it is loaded at run time.
if(PEERLANE_UCX)
  # Under pip, NVIDIA's wheel stands in for missing ones.
  list(TRANSFORM CMAKE_PREFIX_PATH APPEND /libucx/include OUTPUT_VARIABLE ucx_wheels)
  find_path(PEERLANE_UCX_INCLUDE_DIR ucp/api/ucp.h PATHS ${ucx_wheels})
endif()
if(PEERLANE_UCX AND PEERLANE_UCX_INCLUDE_DIR)
  target_sources(peerlane_net PRIVATE fabric.cpp ucp.cpp ucp_context.cpp ucx_worker.cpp)
  target_include_directories(peerlane_net SYSTEM PRIVATE ${PEERLANE_UCX_INCLUDE_DIR})
elseif(NOT PEERLANE_UCX OR PEERLANE_UCX STREQUAL "AUTO")
  message(STATUS "peerlane: no ucx route")
  target_sources(peerlane_net PRIVATE fabric_absent.cpp)
else()
  message(FATAL_ERROR "UCX's headers were not found. Install libucx-dev, or set PEERLANE_UCX=OFF.")
endif()

if(PEERLANE_SANITIZE)
  # ThreadSanitizer cannot follow these fences, and Asio's locks give the same order.
  target_compile_definitions(peerlane_net PRIVATE BOOST_ASIO_DISABLE_FENCED_BLOCK)
endif()
