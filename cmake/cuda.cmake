# Only the Toolkit's headers are needed to build: the driver and NVRTC are loaded at run time.
# Defines the target peerlane_cuda_headers if they are to be used.

if(NOT PEERLANE_CUDA)
  message(STATUS "peerlane: host devices only, as PEERLANE_CUDA is off")
  return()
endif()

# Under pip, NVIDIA's wheels stand in for a missing Toolkit.
set(cuda_wheels)
if(SKBUILD)
  list(TRANSFORM CMAKE_PREFIX_PATH APPEND /nvidia/cu13 OUTPUT_VARIABLE cuda_wheels)
endif()

find_path(PEERLANE_CUDA_INCLUDE_DIR nvrtc.h
  HINTS ${CUDAToolkit_ROOT} ENV CUDA_PATH ENV CUDA_HOME
  PATHS /usr/local/cuda /opt/cuda ${cuda_wheels}
  PATH_SUFFIXES include)

set(cuda_version 0)
if(EXISTS ${PEERLANE_CUDA_INCLUDE_DIR}/cuda.h)
  file(STRINGS ${PEERLANE_CUDA_INCLUDE_DIR}/cuda.h cuda_version REGEX "^#define CUDA_VERSION ")
  string(REGEX MATCH "[0-9]+" cuda_version "${cuda_version}")
endif()

if(cuda_version GREATER_EQUAL 12040)
  message(STATUS "peerlane: CUDA ${cuda_version} in ${PEERLANE_CUDA_INCLUDE_DIR}")
  add_library(peerlane_cuda_headers INTERFACE)
  target_include_directories(peerlane_cuda_headers SYSTEM INTERFACE ${PEERLANE_CUDA_INCLUDE_DIR})
  target_compile_definitions(peerlane_cuda_headers INTERFACE PEERLANE_HAS_CUDA)
elseif(PEERLANE_CUDA STREQUAL "AUTO")
  message(STATUS "peerlane: host devices only, as no CUDA Toolkit 12.4 or later was found")
else()
  message(FATAL_ERROR "No CUDA Toolkit 12.4 or later was found. Set CUDA_PATH, or PEERLANE_CUDA=OFF.")
endif()
