peerlane_library(peerlane_memory SOURCES host_block.cpp pool.cpp USES peerlane_backend)
