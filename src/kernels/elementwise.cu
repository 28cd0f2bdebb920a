// FORMULA gives the result from `a` and, with two inputs, `b`. Each thread moves two packs, loads
// first, so that enough bytes are under way to fill the memory's bandwidth.
template <class In, class Out, int N, bool TwoInputs>
__global__ void elementwise(const In* left, const In* right, Out* out, size_t count) {
  const auto result = [](float a, float b) -> float { return FORMULA; };
  const size_t packs = count / N;
  for (size_t first = size_t(blockIdx.x) * 2 * blockDim.x + threadIdx.x; first < packs;
       first += size_t(gridDim.x) * 2 * blockDim.x) {
    Pack<In, N> a[2], b[2];
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      if (first + k * blockDim.x >= packs) break;
      a[k] = load<N>(left, first + k * blockDim.x);
      b[k] = TwoInputs ? load<N>(right, first + k * blockDim.x) : a[k];
    }
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      if (first + k * blockDim.x >= packs) break;
      store<N>(out, first + k * blockDim.x, [&](int i) { return result(a[k].at[i], b[k].at[i]); });
    }
  }
  if (const size_t i = packs * N + threadIdx.x; blockIdx.x == 0 && i < count) {
    out[i] = result(left[i], TwoInputs ? right[i] : left[i]);
  }
}
