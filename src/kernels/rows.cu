/// One thread's share of a row. If it is `Held`, four packs at most, it is read once into
/// registers; otherwise each pass reads it again.
template <class T, int N, bool Held>
struct Row {
  __device__ Row(const T* values, size_t columns) : values(values), packs(columns / N) {
    if (Held) each_place([&](int k, size_t pack) { held[k] = load<N>(values, pack); });
  }

  template <class Op, class Term>
  __device__ float combine(Term term) const {
    float result = Op::none;
    each_place([&](int k, size_t pack) {
      const Pack<T, N> found = Held ? held[k] : load<N>(values, pack);
#pragma unroll
      for (int i = 0; i < N; ++i) result = Op::of(result, term(float(found.at[i])));
    });
    return across_block<Op>(result);
  }

  /// Writes `term(value) * weight + bias`; either may be null.
  template <class Term>
  __device__ void write(T* out, const T* weight, const T* bias, Term term) const {
    each_place([&](int k, size_t pack) {
      const Pack<T, N> found = Held ? held[k] : load<N>(values, pack);
      const Pack<T, N> factors = weight ? load<N>(weight, pack) : found;
      const Pack<T, N> addends = bias ? load<N>(bias, pack) : found;
      store<N>(out, pack, [&](int i) {
        return term(float(found.at[i])) * (weight ? float(factors.at[i]) : 1.0f) +
               (bias ? float(addends.at[i]) : 0.0f);
      });
    });
  }

  template <class Visit>
  __device__ void each_place(Visit visit) const {
    if constexpr (Held) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (const unsigned pack = threadIdx.x + k * blockDim.x; pack < unsigned(packs))
          visit(k, pack);
      }
    } else {
      for (size_t pack = threadIdx.x; pack < packs; pack += blockDim.x) visit(0, pack);
    }
  }

  const T* values;
  size_t packs;
  Pack<T, N> held[4];
};

enum Kind { softmax, layer_norm, rms_norm };

template <Kind K, class T, int N, bool Held>
__global__ void __launch_bounds__(1024)
    each_row(const T* in, T* out, const T* weight, const T* bias, size_t rows, size_t columns,
             float epsilon) {
  for (size_t index = blockIdx.x; index < rows; index += gridDim.x) {
    const Row<T, N, Held> row(in + index * columns, columns);
    if constexpr (K == softmax) {
      const float top = row.template combine<Max>([](float x) { return x; });
      const float scale = 1 / row.template combine<Sum>([=](float x) { return __expf(x - top); });
      row.write(out + index * columns, nullptr, nullptr,
                [=](float x) { return __expf(x - top) * scale; });
    } else {
      // The variance is taken around the mean, or a large mean would cancel it.
      const float mean =
          K == layer_norm ? row.template combine<Sum>([](float x) { return x; }) / columns : 0;
      const float squares =
          row.template combine<Sum>([=](float x) { return (x - mean) * (x - mean); });
      const float scale = rsqrtf(squares / columns + epsilon);
      row.write(out + index * columns, weight, bias, [=](float x) { return (x - mean) * scale; });
    }
  }
}
