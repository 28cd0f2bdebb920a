// CUDA's math library and arithmetic intrinsics, on the C library's.

#define __PEERLANE_MATH1(name)              \
  extern "C" double name(double) noexcept;  \
  extern "C" float name##f(float) noexcept; \
  inline float name(float a) { return name##f(a); }
#define __PEERLANE_MATH2(name)                                              \
  extern "C" double name(double, double) noexcept;                          \
  extern "C" float name##f(float, float) noexcept;                          \
  inline float name(float a, float b) { return name##f(a, b); }             \
  template <class A, class B>                                               \
  auto name(A a, B b)->decltype(name(double(a), double(b)), a + b + 0.0f) { \
    using Common = decltype(a + b + 0.0f);                                  \
    return name(Common(a), Common(b));                                      \
  }
// clang-format off
__PEERLANE_MATH1(sqrt) __PEERLANE_MATH1(cbrt) __PEERLANE_MATH1(fabs)
__PEERLANE_MATH1(exp) __PEERLANE_MATH1(exp2) __PEERLANE_MATH1(exp10) __PEERLANE_MATH1(expm1)
__PEERLANE_MATH1(log) __PEERLANE_MATH1(log2) __PEERLANE_MATH1(log10) __PEERLANE_MATH1(log1p)
__PEERLANE_MATH1(sin) __PEERLANE_MATH1(cos) __PEERLANE_MATH1(tan)
__PEERLANE_MATH1(asin) __PEERLANE_MATH1(acos) __PEERLANE_MATH1(atan)
__PEERLANE_MATH1(sinh) __PEERLANE_MATH1(cosh) __PEERLANE_MATH1(tanh)
__PEERLANE_MATH1(asinh) __PEERLANE_MATH1(acosh) __PEERLANE_MATH1(atanh)
__PEERLANE_MATH1(erf) __PEERLANE_MATH1(erfc) __PEERLANE_MATH1(tgamma) __PEERLANE_MATH1(lgamma)
__PEERLANE_MATH1(floor) __PEERLANE_MATH1(ceil) __PEERLANE_MATH1(trunc) __PEERLANE_MATH1(round)
__PEERLANE_MATH1(rint) __PEERLANE_MATH1(nearbyint)
__PEERLANE_MATH2(pow) __PEERLANE_MATH2(fmod) __PEERLANE_MATH2(remainder) __PEERLANE_MATH2(atan2)
__PEERLANE_MATH2(fmin) __PEERLANE_MATH2(fmax) __PEERLANE_MATH2(fdim) __PEERLANE_MATH2(hypot)
__PEERLANE_MATH2(copysign) __PEERLANE_MATH2(nextafter)
extern "C" {
  // clang-format on
  double fma(double, double, double) noexcept;
  float fmaf(float, float, float) noexcept;
  double ldexp(double, int) noexcept;
  float ldexpf(float, int) noexcept;
  double frexp(double, int*) noexcept;
  float frexpf(float, int*) noexcept;
  void sincos(double, double*, double*) noexcept;
  void sincosf(float, float*, float*) noexcept;
  double modf(double, double*) noexcept;
  float modff(float, float*) noexcept;
  double nan(const char*) noexcept;
  float nanf(const char*) noexcept;
  long lrint(double) noexcept;
  long lrintf(float) noexcept;
  long lround(double) noexcept;
  long lroundf(float) noexcept;
  long long llrintf(float) noexcept;
  long long llroundf(float) noexcept;
}
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline float rsqrtf(float a) { return 1 / sqrtf(a); }
inline float rsqrt(float a) { return rsqrtf(a); }
inline double rsqrt(double a) { return 1 / sqrt(a); }
inline float normcdff(float a) { return erfc(-a / sqrt(2.0)) / 2; }

inline bool isnan(double a) { return __builtin_isnan(a); }
inline bool isinf(double a) { return __builtin_isinf(a); }
inline bool isfinite(double a) { return __builtin_isfinite(a); }
inline bool signbit(double a) { return __builtin_signbit(a); }

// As in CUDA, a NaN loses to a number, and mixed operands meet in their common type.
#define __PEERLANE_EXTREME(name, beats, T) \
  inline T name(T a, T b) { return b beats a || a != a ? b : a; }
#define __PEERLANE_EXTREMES(T) __PEERLANE_EXTREME(min, <, T) __PEERLANE_EXTREME(max, >, T)
#define __PEERLANE_MIXED(name, A, B)                             \
  inline B name(A a, B b) { return name(static_cast<B>(a), b); } \
  inline B name(B a, A b) { return name(a, static_cast<B>(b)); }
#define __PEERLANE_PAIR(A, B)                                                 \
  __PEERLANE_EXTREMES(A)                                                      \
  __PEERLANE_EXTREMES(B)                                                      \
  __PEERLANE_MIXED(min, A, B) __PEERLANE_MIXED(max, A, B) inline A abs(A a) { \
    return a <= 0 ? 0 - a : a;                                                \
  }
__PEERLANE_PAIR(int, unsigned)
__PEERLANE_PAIR(long, unsigned long)
__PEERLANE_PAIR(long long, unsigned long long)
__PEERLANE_PAIR(float, double)
inline double abs(double a) { return fabs(a); }

// The fast forms are the exact ones here.
#define __expf(a) expf(a)
#define __exp10f(a) exp10f(a)
#define __logf(a) logf(a)
#define __log2f(a) log2f(a)
#define __log10f(a) log10f(a)
#define __sinf(a) sinf(a)
#define __cosf(a) cosf(a)
#define __tanf(a) tanf(a)
#define __powf(a, b) powf(a, b)
#define __sincosf(a, s, c) sincosf(a, s, c)
inline float __fdividef(float a, float b) { return a / b; }
inline float __saturatef(float a) { return a > 0 ? a < 1 ? a : 1 : 0; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float a) { return 1 / a; }
inline float __fsqrt_rn(float a) { return sqrtf(a); }

inline int __float_as_int(float a) { return __builtin_bit_cast(int, a); }
inline unsigned __float_as_uint(float a) { return __builtin_bit_cast(unsigned, a); }
inline float __int_as_float(int a) { return __builtin_bit_cast(float, a); }
inline float __uint_as_float(unsigned a) { return __builtin_bit_cast(float, a); }
inline long long __double_as_longlong(double a) { return __builtin_bit_cast(long long, a); }
inline double __longlong_as_double(long long a) { return __builtin_bit_cast(double, a); }

inline int __popc(unsigned a) { return __builtin_popcount(a); }
inline int __popcll(unsigned long long a) { return __builtin_popcountll(a); }
inline int __clz(int a) { return a ? __builtin_clz(a) : 32; }
inline int __clzll(long long a) { return a ? __builtin_clzll(a) : 64; }
inline int __ffs(int a) { return __builtin_ffs(a); }
inline int __ffsll(long long a) { return __builtin_ffsll(a); }
inline unsigned __brev(unsigned a) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (a >> bit & 1) << (31 - bit);
  return reversed;
}
inline int __mulhi(int a, int b) { return static_cast<long long>(a) * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) {
  return static_cast<unsigned long long>(a) * b >> 32;
}
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
inline int __mul24(int a, int b) { return unsigned(a << 8 >> 8) * unsigned(b << 8 >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
  const unsigned long long bytes = static_cast<unsigned long long>(b) << 32 | a;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

// Conversions saturate, and a NaN becomes 0.
template <class To>
To __peerlane_saturate(double whole) {
  constexpr To least = To(-1) < 0 ? To(1) << (sizeof(To) * 8 - 1) : 0, most = ~least;
  if (whole != whole) return 0;
  return whole <= double(least) ? least : whole >= double(most) ? most : To(whole);
}
#define __PEERLANE_CONVERT(name, From, To, mode, round) \
  inline To name##_##mode(From a) { return __peerlane_saturate<To>(round(a)); }
#define __PEERLANE_CONVERSIONS(name, From, To)  \
  __PEERLANE_CONVERT(name, From, To, rn, rint)  \
  __PEERLANE_CONVERT(name, From, To, rz, trunc) \
  __PEERLANE_CONVERT(name, From, To, ru, ceil)  \
  __PEERLANE_CONVERT(name, From, To, rd, floor)
__PEERLANE_CONVERSIONS(__float2int, float, int)
__PEERLANE_CONVERSIONS(__float2uint, float, unsigned)
__PEERLANE_CONVERSIONS(__float2ll, float, long long)
__PEERLANE_CONVERSIONS(__double2int, double, int)
__PEERLANE_CONVERSIONS(__double2ll, double, long long)
inline float __int2float_rn(int a) { return a; }
inline float __uint2float_rn(unsigned a) { return a; }
inline float __ll2float_rn(long long a) { return a; }
inline float __double2float_rn(double a) { return a; }
inline double __int2double_rn(int a) { return a; }
