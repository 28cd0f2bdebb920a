#include <nvshmem.h>
#include <nvshmemx.h>

// One block. It puts `values` into the next PE's `inbox`, which is symmetric memory, and then reads
// its own inbox into `received`. `seen` gets this PE's number and the count of PEs.
extern "C" __global__ void shift(const int* values, int* inbox, int* received, int* seen,
                                 int count) {
  const int pe = nvshmem_my_pe();
  const int pes = nvshmem_n_pes();
  if (threadIdx.x == 0) {
    seen[0] = pe;
    seen[1] = pes;
  }
  if (pes <= 0) return;  // The module has no state of NVSHMEM's, so a put would fault.

  for (int i = threadIdx.x; i < count; i += blockDim.x)
    nvshmem_int_p(&inbox[i], values[i], (pe + 1) % pes);
  nvshmemx_barrier_all_block();
  for (int i = threadIdx.x; i < count; i += blockDim.x) received[i] = nvshmem_int_g(&inbox[i], pe);
}
