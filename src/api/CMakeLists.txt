peerlane_library(peerlane
  SOURCES buffer.cpp builtins.cpp device.cpp future.cpp kernel.cpp launch.cpp memory.cpp one_sided.cpp
    plan.cpp runtime.cpp
  USES peerlane_client peerlane_engine)
target_include_directories(peerlane PUBLIC ${PROJECT_SOURCE_DIR}/include)
add_library(peerlane::peerlane ALIAS peerlane)
