peerlane_library(test_support SOURCES checks.cpp kernels.cpp rig.cpp runner.cpp)
target_link_libraries(test_support PUBLIC peerlane peerlane_node doctest::doctest)
target_compile_definitions(test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_compile_definitions(test_support PRIVATE PEERLANE_TEST_CACHE="${PROJECT_BINARY_DIR}/tests/cache")

if(TARGET peerlane_cuda_headers)
  target_sources(test_support PRIVATE application.cpp)
  target_link_libraries(test_support PUBLIC peerlane_cuda_headers)

  # It has the real driver's name, so a program that links it, or finds it through
  # LD_LIBRARY_PATH, runs the real back end on it.
  add_library(simulated_driver SHARED
    sim/captures.cpp
    sim/contexts.cpp sim/copies.cpp sim/entry_points.cpp sim/executor.cpp sim/graphs.cpp sim/ipc_handles.cpp
    sim/kernels.cpp sim/launch_attributes.cpp sim/machine.cpp sim/memory.cpp sim/nvrtc.cpp
    sim/streams.cpp sim/tensor_maps.cpp sim/vmm.cpp)
  peerlane_own_code(simulated_driver)
  target_link_libraries(simulated_driver PRIVATE peerlane_backend peerlane_cuda_headers)
  target_link_options(simulated_driver PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(simulated_driver PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/sim)

  if(PEERLANE_TOOLS AND EXISTS ${PEERLANE_CUDA_INCLUDE_DIR}/nvtx3/nvToolsExt.h)
    add_library(nvtx_recorder MODULE nvtx_recorder.cpp)
    peerlane_own_code(nvtx_recorder)
    target_link_libraries(nvtx_recorder PRIVATE peerlane_cuda_headers)
  endif()
endif()
