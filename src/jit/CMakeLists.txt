peerlane_library(peerlane_jit SOURCES launch_check.cpp loader.cpp program.cpp USES peerlane_backend)
