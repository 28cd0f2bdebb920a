peerlane_library(peerlane_jit
  SOURCES arguments.cpp compiler.cpp directives.cpp disk_cache.cpp folders.cpp includes.cpp
          launch_check.cpp loader.cpp program.cpp tensor_map_check.cpp
  USES peerlane_backend)
peerlane_embed(peerlane_jit arguments arguments.cuh)
