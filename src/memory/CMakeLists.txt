peerlane_library(peerlane_memory
  SOURCES host_block.cpp host_copy.cpp periodic_task.cpp pool.cpp registry.cpp slab_source.cpp
  USES peerlane_backend)
