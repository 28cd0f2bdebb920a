// CUDA's keywords, built-in types and built-in variables, for the system compiler.

#define __PEERLANE_HOST__ 1

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
// The threads of a block are fibers of one system thread, which runs one block at a time.
#define __shared__ thread_local

using size_t = decltype(sizeof(0));
using ptrdiff_t = long;
#define NULL __null

#define __PEERLANE_VECTORS(name, T)                                  \
  struct name##1 {                                                   \
    T x;                                                             \
  };                                                                 \
  struct alignas(2 * sizeof(T)) name##2 {                            \
    T x, y;                                                          \
  };                                                                 \
  struct name##3 {                                                   \
    T x, y, z;                                                       \
  };                                                                 \
  struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 {       \
    T x, y, z, w;                                                    \
  };                                                                 \
  inline name##1 make_##name##1(T x) { return {x}; }                 \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }         \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
__PEERLANE_VECTORS(char, signed char)
__PEERLANE_VECTORS(uchar, unsigned char)
__PEERLANE_VECTORS(short, short)
__PEERLANE_VECTORS(ushort, unsigned short)
__PEERLANE_VECTORS(int, int)
__PEERLANE_VECTORS(uint, unsigned)
__PEERLANE_VECTORS(long, long)
__PEERLANE_VECTORS(ulong, unsigned long)
__PEERLANE_VECTORS(longlong, long long)
__PEERLANE_VECTORS(ulonglong, unsigned long long)
__PEERLANE_VECTORS(float, float)
__PEERLANE_VECTORS(double, double)

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
  unsigned x, y, z;
};

static thread_local uint3 threadIdx, blockIdx;
static thread_local dim3 blockDim, gridDim;
constexpr int warpSize = 32;

namespace __peerlane {

namespace abi = ::peerlane::backend::host::abi;

static thread_local abi::Block* block;

template <class T>
struct Identity {
  using type = T;
};
template <class T>
using Same = typename Identity<T>::type;

/// What the compiler's rewrite binds each `extern __shared__` array to.
struct DynamicShared {
  static void* bytes() {
    alignas(1024) static thread_local unsigned char storage[abi::max_shared_bytes];
    return storage;
  }
  template <class Array>
  operator Array&() const {
    return *static_cast<Array*>(bytes());
  }
};

[[noreturn]] inline void fault(const char* reason) {
  block->fault(block, reason);
  __builtin_unreachable();
}

}  // namespace __peerlane

extern "C" {
int printf(const char*, ...);
void* memcpy(void*, const void*, size_t) noexcept;
void* memset(void*, int, size_t) noexcept;
}

// The compiler calls this in place of a division that would kill the process.
extern "C" [[gnu::visibility("hidden")]] void __peerlane_divided_by_zero() __asm__(
    "__ubsan_handle_divrem_overflow");
void __peerlane_divided_by_zero() { __peerlane::fault("it divided an integer by zero"); }

[[noreturn]] inline void __trap() { __peerlane::fault("it called __trap()"); }
#define assert(condition) \
  ((condition) ? void() : __peerlane::fault("assert(" #condition ") failed"))

// Launches never overlap here.
inline void cudaGridDependencySynchronize() {}
inline void cudaTriggerProgrammaticLaunchCompletion() {}

extern "C" int __peerlane_usleep(unsigned) __asm__("usleep");
inline void __nanosleep(unsigned nanoseconds) { __peerlane_usleep(nanoseconds / 1000); }

extern "C" int __peerlane_clock(int, long*) __asm__("clock_gettime");
inline long long clock64() {
  long now[2];
  __peerlane_clock(1, now);
  return now[0] * 1000000000 + now[1];
}

template <class T>
T __ldg(const T* address) {
  return *address;
}
