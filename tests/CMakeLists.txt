find_package(doctest REQUIRED)
add_subdirectory(support)
# Tests take longer to compile than to run.
add_compile_options($<$<CONFIG:Release>:-O1>)

peerlane_library(test_model USES test_support SOURCES
  model/campaign.cpp model/generator.cpp model/player.cpp model/program.cpp model/reference.cpp)

function(peerlane_test_program target)
  add_executable(${target} ${ARGN})
  peerlane_own_code(${target})
  target_link_libraries(${target} PRIVATE test_model test_support)
endfunction()

# peerlane_test(NAME [ENV variable=value...] COMMAND ...). Exit status 77 is a skip.
function(peerlane_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "ENV;COMMAND")
  add_test(NAME ${name} COMMAND ${arg_COMMAND})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 SKIP_RETURN_CODE 77 ENVIRONMENT "${arg_ENV}")
  if(name MATCHES "^gpu")
    set_tests_properties(${name} PROPERTIES RESOURCE_LOCK gpu)
  endif()
endfunction()

peerlane_test_program(unit unit/main.cpp unit/access_table_test.cpp unit/graph_test.cpp unit/host_test.cpp unit/session_test.cpp
  unit/disk_cache_test.cpp unit/failing_files.cpp
  unit/matcher_test.cpp unit/open_test.cpp unit/planner_test.cpp unit/pool_test.cpp unit/registry_test.cpp
  unit/reference_test.cpp unit/liveness_test.cpp unit/manifest_test.cpp
  unit/captured_pair_model_test.cpp
  unit/late_side_model_test.cpp unit/step_queue_test.cpp unit/topology_test.cpp
  unit/staging_test.cpp)
peerlane_test(unit COMMAND unit)
peerlane_test(unit.no-gpu ENV CUDA_VISIBLE_DEVICES= COMMAND unit --no-skip --test-case=*GPU\ that\ is\ not\ there*)
peerlane_test(runner COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/programs/runner_test.sh $<TARGET_FILE:peers>)

# One suite, in two programs: on the real driver, if any, and on the simulated one.
add_library(conformance_cases OBJECT
  conformance/arguments_test.cpp conformance/cache_test.cpp conformance/compile_test.cpp
  conformance/launch_kinds_test.cpp conformance/tensor_map_test.cpp
  conformance/example_test.cpp conformance/failure_test.cpp conformance/guest_test.cpp
  conformance/language_test.cpp conformance/launch_test.cpp conformance/lifetime_test.cpp
  conformance/limits_test.cpp conformance/memory_test.cpp conformance/model_test.cpp
  conformance/one_sided_test.cpp conformance/order_test.cpp conformance/pairing_test.cpp
  conformance/plans_test.cpp conformance/pools_test.cpp
  conformance/progress_test.cpp conformance/random_views_test.cpp
  conformance/small_transfers_test.cpp conformance/views_test.cpp)
peerlane_own_code(conformance_cases)
target_link_libraries(conformance_cases PRIVATE test_support)

peerlane_test_program(conformance conformance/main.cpp conformance/builtins_test.cpp
  gpu/features_test.cpp node/clients_test.cpp node/isolation_test.cpp
  $<TARGET_OBJECTS:conformance_cases>)
peerlane_test_program(gpu_fault gpu/fault.cpp)
peerlane_test(host COMMAND conformance host --test-suite-exclude=builtins,features,node)
peerlane_test(host.builtins COMMAND conformance host --test-suite=builtins)
peerlane_test(host.node COMMAND conformance node:host --test-suite-exclude=builtins,features)
peerlane_test(gpu.node COMMAND conformance node:cuda:0,cuda:0 --test-suite-exclude=builtins)
peerlane_test(gpu COMMAND conformance gpu --test-suite-exclude=builtins,features,node)
peerlane_test(gpu.builtins COMMAND conformance cuda:0,cuda:0 --test-suite=builtins)
peerlane_test(gpu.features COMMAND conformance cuda:0,cuda:0 --test-suite=features)
peerlane_test(gpu.fault COMMAND gpu_fault)

peerlane_test_program(peers peers/main.cpp peers/connections_test.cpp peers/ipc_test.cpp
  peers/ipc_wire_test.cpp peers/model_test.cpp peers/names_test.cpp peers/processes_test.cpp
  peers/messages_test.cpp peers/one_sided_test.cpp peers/plans_test.cpp peers/proxy.cpp peers/ranks_test.cpp peers/reconnection_test.cpp peers/scale_test.cpp peers/support.cpp
  peers/tcp_test.cpp peers/transfers_test.cpp peers/ucx_test.cpp peers/wire_test.cpp)
target_link_libraries(peers PRIVATE OpenSSL::Crypto)
set(any_route --source-file=*transfers_test*,*messages_test*,*processes_test*,*model_test*,*reconnection_test*,*one_sided_test*,*plans_test*)
# A machine may lack what these files need, so they are tests of their own.
set(self_contained --source-file-exclude=*names_test*,*ucx_test*,*beside_test*,*capture_test*)
# Shared memory stands in for RDMA. UCX emulates reads there, and 1.13 cancels the answer to one by a
# field that it has never set, so malloc must give zeros.
set(emulated_reads UCX_POSIX_ERROR_HANDLING=y MALLOC_PERTURB_=255)
set(no_adapter PEERLANE_UCX_TLS=posix ${emulated_reads})
peerlane_test(peers COMMAND peers host,host ${self_contained})
peerlane_test(peers.names COMMAND peers host,host --source-file=*names_test*)
peerlane_test(peers.tcp ENV PEERLANE_TEST_ROUTE=tcp COMMAND peers host,host ${any_route})
peerlane_test(peers.ucx ENV ${no_adapter} COMMAND peers host,host --source-file=*ucx_test*)
peerlane_test(peers.ucx-shm ENV PEERLANE_TEST_ROUTE=ucx ${no_adapter}
  COMMAND peers host,host ${any_route} --test-case-exclude=*16\ processes*)
peerlane_test(gpu.peers COMMAND peers cuda:0,cuda:0 ${self_contained})
peerlane_test(gpu.peers.tcp ENV PEERLANE_TEST_ROUTE=tcp COMMAND peers cuda:0,cuda:0 ${any_route})
peerlane_test(gpu.peers.ucx ENV PEERLANE_TEST_ROUTE=ucx ${no_adapter}
  COMMAND peers cuda:0,cuda:0 ${any_route},*ucx_test*)

peerlane_library(test_workload USES test_support SOURCES faults/workload.cpp)
peerlane_test_program(faults faults/failing_sockets.cpp faults/sockets_test.cpp)
target_link_libraries(faults PRIVATE test_workload)
peerlane_test(faults COMMAND faults)

peerlane_test_program(fuzz fuzz/files.cpp fuzz/main.cpp fuzz/sockets.cpp)
target_link_libraries(fuzz PRIVATE OpenSSL::Crypto)
if(PEERLANE_SANITIZE MATCHES fuzzer)
  target_compile_definitions(fuzz PRIVATE PEERLANE_LIBFUZZER)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
else()
  peerlane_test(fuzz ENV PEERLANE_LOG=off COMMAND fuzz)
endif()

if(TARGET peerlane_cuda_headers)
  target_sources(unit PRIVATE unit/nvrtc_test.cpp)
  find_library(PEERLANE_CUDART cudart HINTS ${PEERLANE_CUDA_INCLUDE_DIR}/../lib64 ${PEERLANE_CUDA_INCLUDE_DIR}/../lib)
  if(PEERLANE_CUDART)
    target_sources(conformance PRIVATE gpu/runtime_api_test.cpp)
    set_source_files_properties(gpu/runtime_api_test.cpp PROPERTIES COMPILE_DEFINITIONS PEERLANE_CUDART="${PEERLANE_CUDART}")
  endif()
  target_sources(conformance_cases PRIVATE
    conformance/application_test.cpp conformance/capture_test.cpp
    conformance/enqueue_wait_test.cpp conformance/ready_code_test.cpp)
  peerlane_test_program(simulated simulated/main.cpp simulated/compiler_test.cpp simulated/refusal_test.cpp
    simulated/features_test.cpp simulated/ipc_test.cpp simulated/model_test.cpp simulated/movers_test.cpp
    simulated/placement_test.cpp simulated/shared_pinned_test.cpp
    simulated/topology_test.cpp $<TARGET_OBJECTS:conformance_cases>)
  target_link_libraries(simulated PRIVATE test_workload simulated_driver)
  # What CI runs under sanitizers.
  add_custom_target(main_suites)
  add_dependencies(main_suites simulated peers fuzz)
  # Or an LD_LIBRARY_PATH with the real driver would win.
  target_link_options(simulated PRIVATE LINKER:--disable-new-dtags)
  foreach(rig driver peers node)
    peerlane_test(sim.${rig} COMMAND simulated ${rig})
  endforeach()
  # The other rigs differ in the route between their devices, on which these files do not depend.
  set(any_rig *arguments_test*,*compile_test*,*language_test*,*launch_kinds_test*,*tensor_map_test*)
  foreach(rig same private one-way from-host)
    peerlane_test(sim.${rig} COMMAND simulated ${rig} --source-file-exclude=${any_rig},*cache_test*)
  endforeach()
  # Each of its runtimes probes 56 pairs, so it runs only the files that depend most on routes.
  peerlane_test(sim.eight COMMAND simulated eight
    --source-file=*model_test*,*one_sided_test*,*random_views_test*,*small_transfers_test*,*order_test*)
  # The cache has cases for two architectures.
  peerlane_test(sim.to-host COMMAND simulated to-host --source-file-exclude=${any_rig})
  set(simulated LD_LIBRARY_PATH=$<TARGET_FILE_DIR:simulated_driver> PEERLANE_NVRTC=libcuda.so.1 PEERLANE_SIM_GPUS=2)
  peerlane_test(sim.unloaded ENV ${simulated} COMMAND unit --no-skip --test-case=*no\ driver)
  peerlane_test(sim.sockets ENV ${simulated} PEERLANE_TEST_ROUTE=tcp
    COMMAND peers cuda:0,cuda:1 --source-file=*transfers_test*,*one_sided_test*,*tcp_test*)
  peerlane_test(sim.ipc ENV ${simulated}
    COMMAND peers cuda:0,cuda:1 --source-file=*transfers_test*,*model_test*,*ipc_test*)
  peerlane_test(sim.losses ENV ${simulated}
    COMMAND peers cuda:0,cuda:1 --source-file=*processes_test*,*reconnection_test*,*one_sided_test*,*plans_test*)
  target_sources(peers PRIVATE peers/beside_test.cpp peers/capture_test.cpp peers/partner.cpp
    peers/shared_queues_test.cpp)
  find_library(PEERLANE_UCP_LIBRARY ucp)
  if(PEERLANE_UCX AND PEERLANE_UCX_INCLUDE_DIR AND PEERLANE_UCP_LIBRARY)
    add_library(ucx_tap SHARED rdma/tap.cpp)
    peerlane_own_code(ucx_tap)
    target_include_directories(ucx_tap SYSTEM PRIVATE ${PEERLANE_UCX_INCLUDE_DIR})
    target_link_libraries(ucx_tap PRIVATE ${PEERLANE_UCP_LIBRARY})
    target_link_options(ucx_tap PRIVATE LINKER:--no-as-needed)
    peerlane_test_program(rdma rdma/main.cpp rdma/faults_test.cpp rdma/gpu_test.cpp
      rdma/memory_test.cpp peers/support.cpp)
    target_link_libraries(rdma PRIVATE ucx_tap simulated_driver)
    target_link_options(rdma PRIVATE LINKER:--disable-new-dtags)
    target_compile_definitions(rdma PRIVATE PEERLANE_TEST_TAP="$<TARGET_FILE:ucx_tap>")
    set(tapped TAP_TLS=posix,self ${emulated_reads})
    # It links UCX, whose memory hooks would clash with a sanitizer's.
    peerlane_test(rdma ENV ${tapped} UCX_MEM_EVENTS=no COMMAND rdma)
    add_dependencies(peers ucx_tap)
    peerlane_test(sim.ucx ENV ${simulated} ${tapped} PEERLANE_UCX=$<TARGET_FILE:ucx_tap>
      PEERLANE_TEST_ROUTE=ucx PEERLANE_SIM_BLOCKING=1 COMMAND peers cuda:0,cuda:1
      "--test-case=a partner finishes*,work behind enqueue_wait*,a stream that waits for one*")
  endif()
  set(beside --source-file=*beside_test*)
  peerlane_test(peers.beside COMMAND peers host,host ${beside})
  set(promise "--test-case=a partner finishes*")
  peerlane_test(sim.beside-apart ENV ${simulated} PEERLANE_SIM_BLOCKING=1 PEERLANE_PEER_ACCESS=0
    COMMAND peers cuda:0,cuda:1 ${promise})
  peerlane_test(sim.beside-host ENV ${simulated} PEERLANE_SIM_BLOCKING=1 COMMAND peers cuda:0,host ${promise})
  set(capture --source-file=*capture_test*)
  peerlane_test(sim.capture ENV ${simulated} PEERLANE_SIM_BLOCKING=1 CUDA_DEVICE_MAX_CONNECTIONS=1
    COMMAND peers cuda:0,cuda:1 ${capture})
  peerlane_test(sim.capture-apart ENV ${simulated} PEERLANE_PEER_ACCESS=0
    COMMAND peers cuda:0,cuda:1 "--test-case=two processes that each capture*")
  foreach(queues 1 8)
    peerlane_test(gpu.capture-${queues} ENV CUDA_DEVICE_MAX_CONNECTIONS=${queues}
      COMMAND peers cuda:0,cuda:0 ${capture})
  endforeach()
  set_tests_properties(sim.driver PROPERTIES COST 1000)  # The longest starts first.
  set(shared_queues "--test-case=*40 streams*,enqueue_wait*")
  foreach(queues 1 8 32)
    set(setting CUDA_DEVICE_MAX_CONNECTIONS=${queues})
    peerlane_test(sim.queues-${queues} ENV ${setting} COMMAND simulated peers ${shared_queues})
    peerlane_test(gpu.queues-${queues} ENV ${setting} COMMAND conformance gpu ${shared_queues})
    peerlane_test(sim.beside-${queues} ENV ${setting} ${simulated} PEERLANE_SIM_BLOCKING=1
      COMMAND peers cuda:0,cuda:1 ${beside},*shared_queues_test*)
    peerlane_test(gpu.beside-${queues} ENV ${setting} COMMAND peers cuda:0,cuda:0 ${beside})
  endforeach()
else()
  peerlane_test(sim COMMAND sh -c "echo 'SKIPPED: the simulated driver needs the CUDA headers' && exit 77")
endif()

if(PEERLANE_TOOLS)
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  set(driver)
  if(TARGET simulated_driver)
    set(driver $<TARGET_SONAME_FILE:simulated_driver>)
  endif()
  peerlane_test(cut-link COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/programs/cut_link.sh $<TARGET_FILE:peerlane_program>)
  peerlane_test(lossy-link COMMAND Python3::Interpreter ${PROJECT_SOURCE_DIR}/tools/bench/shaped_link.py
    $<TARGET_FILE:peerlane_program> --round-trip 4 --loss 1 --rate 1000 --
    blocks --sizes 8,256 --seconds 0 --devices host)

  add_executable(released_program released/program.cpp)
  peerlane_own_code(released_program)
  target_link_libraries(released_program PRIVATE peerlane)

  set(settings PEERLANE_BUILD=${PROJECT_BINARY_DIR} PEERLANE_PROGRAM=$<TARGET_FILE:peerlane_program>
    PEERLANE_SIM=${driver} PYTHONDONTWRITEBYTECODE=1)
  set(here ${CMAKE_CURRENT_SOURCE_DIR})
  set(unittest $<TARGET_FILE:Python3::Interpreter> ${here}/support/run_unittest.py)
  peerlane_test(node ENV ${settings} COMMAND ${unittest} ${here}/node test_*.py)
  peerlane_test(programs ENV ${settings} COMMAND ${unittest} ${here}/programs programs_test.py)
  add_executable(scripted observing/scripted.cpp)
  peerlane_own_code(scripted)
  target_compile_options(scripted PRIVATE -g1)
  target_link_libraries(scripted PRIVATE peerlane)
  peerlane_test(observing ENV ${settings} PEERLANE_HAS_LIBBACKTRACE=${PEERLANE_HAS_LIBBACKTRACE}
    COMMAND ${unittest} ${here}/observing test_*.py)
  peerlane_test(released ENV ${settings} PEERLANE_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache
    COMMAND ${unittest} ${here}/released test_node_files.py)
endif()
