peerlane_library(peerlane_kernels SOURCES small_copy.cpp USES peerlane_jit)
peerlane_embed(peerlane_kernels small_copy small_copy.cu)
