// The element types, and packs of them that move as one access. No header is needed, so these
// kernels compile wherever NVRTC does, and on `host`.

using f32 = float;

struct f16 {
  f16() = default;
#ifdef __PEERLANE_HOST__
#ifdef __FLT16_MAX__
  f16(float value) : bits(__builtin_bit_cast(unsigned short, _Float16(value))) {}
  operator float() const { return __builtin_bit_cast(_Float16, bits); }
#endif
#else
  __device__ f16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
#endif
  unsigned short bits;
};

struct bf16 {
  bf16() = default;
  __device__ bf16(float value) {
    const unsigned wide = __float_as_uint(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
  unsigned short bits;
};

template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T at[N];
};

template <int N, class T>
__device__ Pack<T, N> load(const T* values, size_t pack) {
  return reinterpret_cast<const Pack<T, N>*>(values)[pack];
}

/// Stores `value(0)` to `value(N - 1)`.
template <int N, class T, class Value>
__device__ void store(T* values, size_t pack, Value value) {
  Pack<T, N> made;
#pragma unroll
  for (int i = 0; i < N; ++i) made.at[i] = value(i);
  reinterpret_cast<Pack<T, N>*>(values)[pack] = made;
}

struct Sum {
  static constexpr float none = 0;
  __device__ static float of(float a, float b) { return a + b; }
};
struct Max {
  static constexpr float none = -INFINITY;
  __device__ static float of(float a, float b) { return a > b || a != a ? a : b; }
};
struct Min {
  static constexpr float none = INFINITY;
  __device__ static float of(float a, float b) { return a < b || a != a ? a : b; }
};

/// Gives every thread of a block of whole warps the combination of all their values.
template <class Op>
__device__ float across_block(float value) {
  __shared__ float warps[32];
  for (int flip = 16; flip > 0; flip /= 2) value = Op::of(value, __shfl_xor_sync(~0u, value, flip));
  __syncthreads();  // The last call's readers are done.
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = warps[0];
  for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) value = Op::of(value, warps[warp]);
  return value;
}
