peerlane_library(peerlane_kernels SOURCES builtin_sources.cpp copy_kernels.cpp step_order.cpp USES peerlane_jit)
peerlane_embed(peerlane_kernels builtins values.cuh elementwise.cu reduce.cu rows.cu transpose.cu)
peerlane_embed(peerlane_kernels copy copy.cu step.cu replay.cu)
