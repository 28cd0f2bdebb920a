peerlane_library(peerlane_jit
  SOURCES compiler.cpp disk_cache.cpp includes.cpp launch_check.cpp loader.cpp program.cpp
  USES peerlane_backend)
