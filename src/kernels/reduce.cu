// Both reduce the middle axis of [outer, length, inner] in `splits` interleaved parts, and write
// [outer, splits, inner]. The order of the operations depends only on the shape.

/// Calls `take` with `fetch(i)` for each `i` from `first`, with four fetches under way at once.
template <class Fetch, class Take>
__device__ void stream(size_t first, size_t end, size_t step, Fetch fetch, Take take) {
  for (; first + 3 * step < end; first += 4 * step) {
    const auto a = fetch(first), b = fetch(first + step), c = fetch(first + 2 * step),
               d = fetch(first + 3 * step);
    take(a), take(b), take(c), take(d);
  }
  for (; first < end; first += step) take(fetch(first));
}

/// For `inner` of 1. Only a lone row may have a length that is no multiple of N.
template <class Op, class T, int N>
__global__ void reduce_rows(const T* in, float* out, size_t outer, size_t length, size_t,
                            size_t splits) {
  for (size_t piece = blockIdx.x; piece < outer * splits; piece += gridDim.x) {
    const T* const row = in + piece / splits * length;
    const size_t first = piece % splits * blockDim.x + threadIdx.x;
    float result = first < length % N ? float(row[length - 1 - first]) : Op::none;
    stream(
        first, length / N, splits * blockDim.x, [&](size_t pack) { return load<N>(row, pack); },
        [&](Pack<T, N> found) {
          float part = found.at[0];
#pragma unroll
          for (int i = 1; i < N; ++i) part = Op::of(part, found.at[i]);
          result = Op::of(result, part);
        });
    result = across_block<Op>(result);
    if (threadIdx.x == 0) out[piece] = result;
  }
}

template <class Op, class T, int N>
__global__ void reduce_columns(const T* in, float* out, size_t outer, size_t length, size_t inner,
                               size_t splits) {
  __shared__ float shares[N][8][32];
  const size_t packs = inner / N, strips = (packs + 31) / 32;
  for (size_t piece = blockIdx.x; piece < outer * splits * strips; piece += gridDim.x) {
    const size_t part = piece / strips, pack = piece % strips * 32 + threadIdx.x;
    const T* const slice = in + part / splits * length * inner;
    float results[N];
    for (float& result : results) result = Op::none;
    stream(
        part % splits * 8 + threadIdx.y, pack < packs ? length : 0, splits * 8,
        [&](size_t row) { return load<N>(slice + row * inner, pack); },
        [&](Pack<T, N> found) {
#pragma unroll
          for (int i = 0; i < N; ++i) results[i] = Op::of(results[i], found.at[i]);
        });
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i) shares[i][threadIdx.y][threadIdx.x] = results[i];
    __syncthreads();
    if (threadIdx.y >= N || pack >= packs) continue;
    float total = Op::none;
    for (int y = 0; y < 8; ++y) total = Op::of(total, shares[threadIdx.y][y][threadIdx.x]);
    out[part * inner + pack * N + threadIdx.y] = total;
  }
}
