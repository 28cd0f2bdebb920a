find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

peerlane_library(peerlane_bench
  SOURCES bench/baseline_host.cpp bench/cases.cpp bench/compile.cpp bench/idle.cpp bench/kernels.cpp
          bench/launch.cpp bench/matrix.cpp bench/memory.cpp bench/node.cpp
          bench/overlap.cpp bench/payload.cpp
          bench/pending.cpp bench/plans.cpp bench/result.cpp bench/sizes.cpp bench/small.cpp bench/transfer.cpp
          bench/two_processes.cpp bench/views.cpp bench/baseline_pull.cpp bench/baseline_sockets.cpp
  USES peerlane OpenSSL::SSL)
if(TARGET peerlane_cuda_headers)
  target_sources(peerlane_bench PRIVATE
    bench/baseline_cuda.cpp bench/baseline_nccl.cpp bench/baseline_pull_cuda.cpp
    bench/baseline_views.cpp)
  target_link_libraries(peerlane_bench PRIVATE peerlane_cuda_headers)
endif()

add_executable(peerlane_program
  cli/bench_command.cpp cli/bench_plot.cpp cli/bench_table.cpp cli/devices_command.cpp
  cli/output.cpp cli/own_node.cpp cli/serve_command.cpp cli/status_command.cpp cli/main.cpp
  cli/second_process.cpp cli/selection.cpp cli/selftest_checks.cpp cli/selftest_command.cpp
  cli/selftest_remote.cpp cli/selftest_results.cpp cli/login.cpp cli/topology_output.cpp
  cli/unpaired_halves.cpp cli/clock_shifts.cpp cli/trace_command.cpp cli/trace_reader.cpp)
peerlane_own_code(peerlane_program)
target_compile_definitions(peerlane_program PRIVATE PEERLANE_VERSION="${PROJECT_VERSION}")
target_link_libraries(peerlane_program PRIVATE
  peerlane peerlane_node peerlane_bench CLI11::CLI11 nlohmann_json::nlohmann_json)
set_target_properties(peerlane_program PROPERTIES
  OUTPUT_NAME peerlane RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

function(peerlane_example name)
  add_executable(${name} ${ARGN})
  peerlane_own_code(${name})
  target_link_libraries(${name} PRIVATE peerlane::peerlane)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
endfunction()

peerlane_example(hello examples/hello/main.cpp)
foreach(name all_reduce kv_cache stencil)
  peerlane_example(${name} examples/${name}/main.cpp)
endforeach()
peerlane_example(pipeline examples/pipeline/files.cpp examples/pipeline/main.cpp)
target_link_libraries(pipeline PRIVATE CLI11::CLI11)
