// Barriers, warp operations and atomics.

namespace __peerlane {

inline unsigned thread() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}
inline unsigned lane() { return thread() % 32; }

// Other fibers run during these two, and leave their own index behind.
inline abi::BarrierCount barrier(bool vote) {
  const uint3 self = threadIdx;
  const abi::BarrierCount arrived = block->barrier(block, thread(), vote);
  threadIdx = self;
  return arrived;
}

inline abi::Exchange exchange(unsigned mask, unsigned long long value) {
  const uint3 self = threadIdx;
  const abi::Exchange result = block->exchange(block, thread(), mask, value);
  threadIdx = self;
  return result;
}

template <class T>
T shuffle(unsigned mask, T value, unsigned source) {
  static_assert(sizeof(T) <= 8, "a shuffle moves at most 8 bytes");
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  const abi::Exchange all = exchange(mask, bits);
  if (all.lanes >> source & 1) memcpy(&value, &all.values[source], sizeof value);
  return value;
}

template <class T, class Step>
T fold(unsigned mask, unsigned long long value, T result, Step step) {
  const abi::Exchange all = exchange(mask, value);
  for (unsigned i = 0; i < 32; ++i) {
    if (all.lanes >> i & 1) result = step(result, all.values[i], i);
  }
  return result;
}

template <class T, class Change>
T update(T* address, Change change) {
  T old;
  __atomic_load(address, &old, __ATOMIC_RELAXED);
  for (T next = change(old);
       !__atomic_compare_exchange(address, &old, &next, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED);
       next = change(old)) {
  }
  return old;
}

}  // namespace __peerlane

inline void __syncthreads() { __peerlane::barrier(false); }
inline int __syncthreads_count(int vote) { return __peerlane::barrier(vote).votes; }
inline int __syncthreads_or(int vote) { return __peerlane::barrier(vote).votes != 0; }
inline int __syncthreads_and(int vote) { return __peerlane::barrier(!vote).votes == 0; }
inline void __syncwarp(unsigned mask = ~0u) { __peerlane::exchange(mask, 0); }

inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_block() { __atomic_signal_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __threadfence(); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return __peerlane::shuffle(mask, value, (__peerlane::lane() & -width) | (source & (width - 1)));
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const unsigned lane = __peerlane::lane();
  return __peerlane::shuffle(mask, value, lane % width >= delta % 32 ? lane - delta % 32 : lane);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const unsigned lane = __peerlane::lane();
  const bool inside = lane % width + delta % 32 < unsigned(width);
  return __peerlane::shuffle(mask, value, inside ? lane + delta % 32 : lane);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  const unsigned lane = __peerlane::lane();
  const unsigned source = lane ^ (flip & 31);
  return __peerlane::shuffle(mask, value, source / width <= lane / width ? source : lane);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return __peerlane::fold(mask, vote != 0, 0u,
                          [](unsigned all, auto one, unsigned i) { return all | one << i; });
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  return __peerlane::fold(mask, bits, 0u, [=](unsigned all, auto one, unsigned i) {
    return all | unsigned(one == bits) << i;
  });
}

#define __PEERLANE_REDUCE(name, start, step)                                                 \
  template <class T>                                                                         \
  T __reduce_##name##_sync(unsigned mask, T value) {                                         \
    return __peerlane::fold(mask, value, T(start), [](T a, T b, unsigned) { return step; }); \
  }
__PEERLANE_REDUCE(add, 0, a + b)
__PEERLANE_REDUCE(min, value, b < a ? b : a)
__PEERLANE_REDUCE(max, value, b > a ? b : a)
__PEERLANE_REDUCE(and, value, a& b)
__PEERLANE_REDUCE(or, 0, a | b)
__PEERLANE_REDUCE(xor, 0, a ^ b)

#define __PEERLANE_ATOMIC_SCOPE(name, next)                             \
  template <class T>                                                    \
  T name(T* address, __peerlane::Same<T> value) {                       \
    return __peerlane::update(address, [=](T old) { return T(next); }); \
  }
#define __PEERLANE_ATOMIC(name, next)         \
  __PEERLANE_ATOMIC_SCOPE(name, next)         \
  __PEERLANE_ATOMIC_SCOPE(name##_block, next) \
  __PEERLANE_ATOMIC_SCOPE(name##_system, next)
__PEERLANE_ATOMIC(atomicAdd, old + value)
__PEERLANE_ATOMIC(atomicSub, old - value)
__PEERLANE_ATOMIC(atomicExch, (void(old), value))
__PEERLANE_ATOMIC(atomicMin, value < old ? value : old)
__PEERLANE_ATOMIC(atomicMax, value > old ? value : old)
__PEERLANE_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
__PEERLANE_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
__PEERLANE_ATOMIC(atomicAnd, old& value)
__PEERLANE_ATOMIC(atomicOr, old | value)
__PEERLANE_ATOMIC(atomicXor, old ^ value)

template <class T>
T atomicCAS(T* address, __peerlane::Same<T> expected, __peerlane::Same<T> value) {
  return __peerlane::update(address, [=](T old) { return old == expected ? value : old; });
}
#define atomicCAS_block atomicCAS
#define atomicCAS_system atomicCAS
