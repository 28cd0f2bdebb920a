find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
# The distributions' DLPack is too old. Its makers' wheel has the header, and nothing of it is linked.
list(TRANSFORM CMAKE_PREFIX_PATH APPEND /tvm_ffi/include OUTPUT_VARIABLE dlpack_wheels)
find_path(PEERLANE_DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED
  HINTS ${dlpack_wheels} ${Python_SITEARCH}/tvm_ffi/include)

nanobind_add_module(_native NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS
  native/array.cpp native/buffer.cpp native/builtins.cpp native/device.cpp native/export.cpp
  native/foreign.cpp native/future.cpp native/indices.cpp native/interpreter.cpp native/kernel.cpp
  native/launch.cpp native/loan.cpp native/message.cpp native/module.cpp native/one_sided.cpp native/plan.cpp
  native/ranks.cpp native/records.cpp
  native/runtime.cpp native/stream.cpp native/tensor_map.cpp native/torch_allocator.cpp
  native/traits.cpp native/unconfirmed.cpp)
peerlane_own_code(_native)
set_target_properties(_native PROPERTIES UNITY_BUILD_BATCH_SIZE 8)
target_include_directories(_native SYSTEM PRIVATE ${PEERLANE_DLPACK_INCLUDE_DIR})
target_compile_options(_native PRIVATE -O2)
target_compile_definitions(_native PRIVATE PEERLANE_VERSION="${PROJECT_VERSION}")
target_link_libraries(_native PRIVATE peerlane)
# PyTorch has its own fmt, and may have another peerlane beside it.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)

install(TARGETS _native LIBRARY DESTINATION peerlane)
install(FILES _peerlane_torch_hook.py DESTINATION .)
