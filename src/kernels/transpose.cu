// Through a tile in shared memory, so that both the reads and the writes go along rows.
// Neighbouring blocks write neighbouring bytes, which matters more to the memory than how they
// read.
template <class T>
__global__ void __launch_bounds__(256) transpose(const T* in, T* out, size_t rows, size_t columns) {
  __shared__ T tile[64][64 + 4 / sizeof(T)];  // The padding spreads a column over all banks.
  const size_t down = (rows + 63) / 64, across = (columns + 63) / 64;
  for (size_t piece = blockIdx.x; piece < down * across; piece += gridDim.x) {
    const size_t top = piece % down * 64, left = piece / down * 64;
    const unsigned height = min(rows - top, size_t(64)), width = min(columns - left, size_t(64));
    const T* const from = in + top * columns + left;
    T* const to = out + left * rows + top;
    T held[16];
#pragma unroll
    for (int k = 0; k < 16; ++k) {
      const unsigned y = threadIdx.y + k / 2 * 8, x = threadIdx.x + k % 2 * 32;
      held[k] = y < height && x < width ? from[y * columns + x] : T();
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < 16; ++k) tile[threadIdx.y + k / 2 * 8][threadIdx.x + k % 2 * 32] = held[k];
    __syncthreads();
#pragma unroll
    for (int k = 0; k < 16; ++k) {
      const unsigned y = threadIdx.y + k / 2 * 8, x = threadIdx.x + k % 2 * 32;
      if (y < width && x < height) to[y * rows + x] = tile[x][y];
    }
  }
}
