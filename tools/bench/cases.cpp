#include "tools/bench/cases.hpp"

#include <array>

namespace peerlane::bench {

std::span<const Case> cases() {
  static constexpr std::array all{
      Case{"transfer", "one at a time, from the first device to the second", run_transfer, true,
           "4K:1G", "4K:64M"},
      Case{"small", "independent transfers, sustained", run_small, true, "4K"},
      Case{"plan", "a plan of 1,024 transfers, and one of 64 steps with launches", run_plan, true,
           "4K"},
      Case{"blocks", "8,192 scattered blocks of each size", run_blocks, true, "4K"},
      Case{"strided", "128 MiB (8 on host) in rows of each size", run_strided, true,
           "16,64,512,4K,64K,1M"},
      Case{"pending", "100,000 waiting transfers, or pieces of a view, against 10,000", run_pending,
           true},
      Case{"matrix", "every pair of devices, one way and both ways", run_matrix, true, "256M",
           "16M"},
      Case{"overlap", "how much transfers slow a running kernel", run_overlap, true, "64M", "4M"},
      Case{"launch", "sustained, the caller's share, and one with a wait", run_launch, false},
      Case{"idle", "memory over a million transfers, then processor time at rest", run_idle, true},
      Case{"memory", "a pooled allocate and free, and a write from pageable memory", run_memory,
           false, "512M", "64M"},
      Case{"node", "launches, a write, a read and 100 clients, through a node", run_node, false,
           "1G", "64M"},
      Case{"compile", "a hit in the disk cache", run_compile, false},
      Case{"kernels", "each built-in kernel on a matrix of 4,096 columns", run_kernels, false, "1G",
           "1M"}};
  return all;
}

}  // namespace peerlane::bench
