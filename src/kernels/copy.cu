// The kernels behind copies. copy_kernels.cpp has the same structs.
using U64 = unsigned long long;

// A thread has so many loads in flight before it stores.
constexpr unsigned depth = 4;

// Moves the words of a tile for each `tile`-th of `tiles`: `load(i)` reads one, `place(i)` says
// where.
template <class Word, class Load, class Place>
__device__ void move_words(U64 count, U64 tile, U64 tiles, Load load, Place place) {
  const U64 span = U64(blockDim.x) * depth;
  for (U64 first = tile * span + threadIdx.x; first < count; first += tiles * span) {
    Word words[depth];
    Word* places[depth];  // Before any store, so that the look-ups overlap the loads.
#pragma unroll
    for (unsigned k = 0; k < depth; ++k) {
      const U64 i = first + k * blockDim.x;
      places[k] = i < count ? place(i) : nullptr;
      if (i < count) words[k] = load(i);
    }
#pragma unroll
    for (unsigned k = 0; k < depth; ++k) {
      if (places[k] != nullptr) *places[k] = words[k];
    }
  }
}

template <class Word>
__device__ void copy_words(U64 to, U64 from, U64 bytes, U64 tile, U64 tiles) {
  move_words<Word>(
      bytes / sizeof(Word), tile, tiles,
      [&](U64 i) { return reinterpret_cast<const Word*>(from)[i]; },
      [&](U64 i) { return reinterpret_cast<Word*>(to) + i; });
}

// Where both ends are out of line alike, only the first and last bytes go one by one.
__device__ void copy_run(U64 to, U64 from, U64 bytes, U64 tile, U64 tiles) {
  const unsigned word = (to ^ from) % 16 == 0 ? 16 : (to ^ from) % 4 == 0 ? 4 : 1;
  const U64 head = (0 - to & word - 1) < bytes ? 0 - to & word - 1 : bytes;
  const U64 body = bytes - head & ~U64(word - 1);
  if (word == 16) copy_words<uint4>(to + head, from + head, body, tile, tiles);
  if (word == 4) copy_words<unsigned>(to + head, from + head, body, tile, tiles);
  if (word == 1) copy_words<char>(to, from, body, tile, tiles);
  if (tile == 0 && threadIdx.x < bytes - body) {
    const U64 i = threadIdx.x < head ? threadIdx.x : threadIdx.x + body;
    reinterpret_cast<char*>(to)[i] = reinterpret_cast<const char*>(from)[i];
  }
}

// One block. Once all bytes are visible everywhere, it stores `value` in `flag`, in host memory.
__global__ void __launch_bounds__(1024)
    copy_and_signal(char* to, const char* from, U64 bytes, volatile U64* flag, U64 value) {
  copy_run(reinterpret_cast<U64>(to), reinterpret_cast<U64>(from), bytes, 0, 1);
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence_system();
    *flag = value;
  }
}

// One thread for each vector. In a graph, so little code starts sooner than `copy_each` does.
__global__ void __launch_bounds__(256) copy_aligned(uint4* to, const uint4* from, U64 count) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = from[i];
}

template <unsigned Room>
struct Copies {
  U64 count;
  struct {
    U64 to, from, bytes;
  } items[Room];
};

template <unsigned Room>
__global__ void __launch_bounds__(1024) copy_each(const __grid_constant__ Copies<Room> copies) {
  for (unsigned i = blockIdx.x; i < copies.count; i += gridDim.x)
    copy_run(copies.items[i].to, copies.items[i].from, copies.items[i].bytes, blockIdx.y,
             gridDim.y);
}

struct Divisor {
  // Returns the quotient, and leaves the remainder. The estimate is at most one too small.
  __device__ U64 divide(U64& number) const {
    U64 quotient = __umul64hi(number, inverse);
    number -= quotient * value;
    if (number >= value) number -= value, ++quotient;
    return quotient;
  }

  U64 value;
  U64 inverse;  // (2^64 - 1) / value
};

// A `Selection`, counted in bytes.
struct Side {
  enum Kind : unsigned { flat, lattice, table, narrow_table, ragged, repeated };

  // `hint` is a ragged table's run at or before `at`.
  template <bool IsTableConstant>
  __device__ U64 locate(U64 at, U64& hint) const {
    at += first;
    if (kind == flat) return at;
    if (kind == ragged) {
      for (U64 past = at < starts[hint + 1] ? 0 : runs; hint + 1 < past;) {
        const U64 middle = (hint + past) / 2;
        if (starts[middle] <= at) {
          hint = middle;
        } else {
          past = middle;
        }
      }
      return origin + places[hint] + (at - starts[hint]);
    }
    U64 index = run.divide(at);
    at += origin;
    if (kind == table) return at + (IsTableConstant ? __ldg(places + index) : places[index]) * unit;
    if (kind == narrow_table) {
      const unsigned* const place = reinterpret_cast<const unsigned*>(places) + index;
      return at + (IsTableConstant ? __ldg(place) : *place) * unit;
    }
#pragma unroll 1
    for (unsigned d = 0; d + 1 < rank; ++d) {
      const U64 outer = counts[d].divide(index);
      at += index * strides[d];
      index = outer;
    }
    return at + index * strides[rank - 1];
  }

  // How many bytes from `at` on lie in a row. `hint` is as `locate(at, hint)` has left it.
  __device__ U64 run_left(U64 at, U64 hint) const {
    at += first;
    if (kind == flat) return ~U64(0);
    if (kind == ragged) return starts[hint + 1] - at;
    run.divide(at);
    return run.value - at;
  }

  Kind kind;
  unsigned rank;
  U64 first;
  U64 origin;  // Or the 8 bytes that are repeated.
  Divisor run;
  const U64* places;
  const U64* starts;
  U64 unit;
  U64 runs;
  Divisor counts[8];
  U64 strides[8];
};

// The source leaves the cache first, so that more of what is written stays for its reader.
template <class Word>
__device__ Word load_once(const Word* place) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Word) == 16) return __ldcs(place);
#endif
  return *place;
}

template <class Word>
__device__ Word word_of(U64 pattern, U64 at) {
  if constexpr (sizeof(Word) == 16) {
    return {unsigned(pattern), unsigned(pattern >> 32), unsigned(pattern), unsigned(pattern >> 32)};
  } else {
    return Word(pattern >> at % 8 * 8);
  }
}

template <class Word, bool IsTableConstant>
__device__ void gather_words(const Side& to, const Side& from, U64 bytes, U64 tile, U64 tiles) {
  U64 to_hint = 0, from_hint = 0;
  move_words<Word>(
      bytes / sizeof(Word), tile, tiles,
      [&](U64 i) {
        if (from.kind == Side::repeated) return word_of<Word>(from.origin, i * sizeof(Word));
        return load_once(reinterpret_cast<const Word*>(
            from.locate<IsTableConstant>(i * sizeof(Word), from_hint)));
      },
      [&](U64 i) {
        return reinterpret_cast<Word*>(to.locate<IsTableConstant>(i * sizeof(Word), to_hint));
      });
}

template <class Word>
__global__ void __launch_bounds__(1024)
    gather(const __grid_constant__ Side to, const __grid_constant__ Side from, U64 bytes) {
  gather_words<Word, true>(to, from, bytes, blockIdx.x, gridDim.x);
}
