peerlane_library(peerlane_memory SOURCES host_block.cpp host_copy.cpp pool.cpp USES peerlane_backend)
