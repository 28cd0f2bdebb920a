find_library(PEERLANE_BOOST_CONTEXT boost_context HINTS ${Boost_DIR}/../..)
if(NOT PEERLANE_BOOST_CONTEXT)
  message(FATAL_ERROR "Boost.Context's library was not found. Install libboost-context-dev, or name "
                      "the folder of libboost_context.a in CMAKE_LIBRARY_PATH.")
endif()

peerlane_library(peerlane_backend
  SOURCES device_name.cpp open.cpp source_text.cpp trace.cpp
          host/block_runner.cpp host/compiler.cpp host/context.cpp host/dynamic_shared.cpp
          host/grid_runner.cpp host/module.cpp host/shared_arena.cpp host/stream.cpp
          host/subprocess.cpp
  USES peerlane_views peerlane_base ${PEERLANE_BOOST_CONTEXT})

peerlane_embed(peerlane_backend host_shim host/abi.hpp
  host/shim/language.cuh host/shim/cooperation.cuh host/shim/math.cuh host/shim/entry.cuh)
set_source_files_properties(host/block_runner.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)

if(TARGET peerlane_cuda_headers)
  target_sources(peerlane_backend PRIVATE
    cuda/callers_stream.cpp cuda/capture.cpp
    cuda/context.cpp cuda/driver.cpp cuda/fence.cpp cuda/function.cpp cuda/gpus.cpp
    cuda/host_segments.cpp cuda/launch_chain.cpp cuda/module.cpp cuda/nvrtc.cpp cuda/pointer.cpp
    cuda/sharing.cpp cuda/stream.cpp cuda/stuck.cpp cuda/tensor_map.cpp cuda/toolkit.cpp cuda/vmm.cpp)
  target_link_libraries(peerlane_backend PRIVATE $<BUILD_INTERFACE:peerlane_cuda_headers>)
else()
  target_sources(peerlane_backend PRIVATE cuda/absent.cpp)
endif()
