// <peerlane/arguments.cuh>: kernel parameters that know their bounds. `compile` provides it.
#ifndef PEERLANE_ARGUMENTS_CUH
#define PEERLANE_ARGUMENTS_CUH

namespace peerlane {
namespace detail {

#ifdef PEERLANE_CHECKED
inline constexpr bool checked = true;
#else
inline constexpr bool checked = false;
#endif

// The first access of a launch that was out of range, in host memory.
struct BoundsViolation {
  unsigned happened;
  unsigned dimension;
  long long index;
  long long length;
};

// Where a dropped access goes.
template <class T>
struct Sink {
  alignas(T) char bytes[sizeof(T)];
};
template <class T>
__device__ Sink<T> sink;

template <class T>
struct Elements {
  __device__ bool admits([[maybe_unused]] unsigned dimension, [[maybe_unused]] long long index,
                         [[maybe_unused]] long long length) const {
#ifdef PEERLANE_CHECKED
    if (index < 0 || index >= length) {
      if (atomicCAS(&violation->happened, 0u, 1u) == 0) {
        violation->dimension = dimension;
        violation->index = index;
        violation->length = length;
      }
      return false;
    }
#endif
    return true;
  }

  __device__ static T& nowhere() { return *reinterpret_cast<T*>(sink<T>.bytes); }

  T* first;
#ifdef PEERLANE_CHECKED
  BoundsViolation* violation;
#endif
};

// The bits of `backend::ArrayType`.
template <class T, unsigned Rank, class Index>
struct ArrayKind {
  static_assert(sizeof(T) < 16384, "an element has less than 16 KiB");
  static_assert(sizeof(Index) == 4 || sizeof(Index) == 8, "an index has 32 or 64 bits");
  __host__ __device__ static constexpr unsigned bits(unsigned value) {
    return value > 1 ? 1 + bits(value / 2) : 0;
  }
  static constexpr unsigned type = 'a' | Rank << 8 | (sizeof(Index) == 8) << 12 | checked << 13 |
                                   bits(alignof(T)) << 14 | sizeof(T) << 18 |
                                   __peerlane::Element<T>::bits;
};

}  // namespace detail

// The parameter for a contiguous `Buffer`.
template <class T, class Index = long long>
class Span {
 public:
  __device__ T* data() const { return elements_.first; }
  __device__ Index size() const { return size_; }

  template <class Integer>
  __device__ T& operator[](Integer index) const {
    return elements_.admits(0, index, size_) ? data()[Index(index)] : elements_.nowhere();
  }

 private:
  detail::Elements<T> elements_;
  Index size_;
};

// The parameter for a `Tensor`. Dimension 0 is the outermost.
template <class T, unsigned Rank, class Index = long long>
class TensorSpan {
  static_assert(Rank >= 1 && Rank <= 8, "a tensor has 1 to 8 dimensions");
  static_assert(Index(-1) < 0, "strides have a sign, so the index type needs one");

 public:
  // The element whose indices are all 0.
  __device__ T* data() const { return elements_.first; }
  __device__ Index shape(unsigned dimension) const { return shape_[dimension]; }
  // In elements.
  __device__ Index stride(unsigned dimension) const { return strides_[dimension]; }

  __device__ Index size() const {
    Index count = 1;
    for (unsigned i = 0; i < Rank; ++i) count *= shape_[i];
    return count;
  }

  template <class... Integers>
  __device__ T& operator()(Integers... indices) const {
    static_assert(sizeof...(indices) == Rank, "give one index for each dimension");
    const long long at[] = {static_cast<long long>(indices)...};
    Index offset = 0;
    for (unsigned i = 0; i < Rank; ++i) {
      if (!elements_.admits(i, at[i], shape_[i])) return elements_.nowhere();
      offset += Index(at[i]) * strides_[i];
    }
    return data()[offset];
  }

 private:
  detail::Elements<T> elements_;
  Index shape_[Rank];
  Index strides_[Rank];
};

// The parameter for a `TensorMap`, declared `const __grid_constant__`: a `CUtensorMap`.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

}  // namespace peerlane

template <class T, class Index>
struct __peerlane::Kind<peerlane::Span<T, Index>> : peerlane::detail::ArrayKind<T, 0, Index> {};
template <class T, unsigned Rank, class Index>
struct __peerlane::Kind<peerlane::TensorSpan<T, Rank, Index>>
    : peerlane::detail::ArrayKind<T, Rank, Index> {};

#endif
