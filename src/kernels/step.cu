// The kernel that is queued before its work is known. It follows copy.cu in one unit, and
// step_order.hpp has the same structs, with their meaning.

constexpr unsigned step_threads = 512;

struct StepWords {
  unsigned arrived, go, begun, ended;
};

struct StepCounts {
  unsigned blocks, finished, published, tiles_taken;
};

struct Item {
  U64 to, from, bytes;
  const volatile unsigned* claim;
  unsigned token, first_tile;
};

struct Scatter {
  Item whole;
  Side to, from;
  Item uploads[2];
};

struct alignas(16) Order {
  U64 tag;
  volatile U64* activity;
  unsigned count, tiles, shares;
  unsigned short word, vectors;
  union {
    Item items[128];
    Scatter scatter;
  };
};

// What a block learns at the start of a round.
enum News : unsigned { has_work = 1, is_last = 2, news_bits = 2 };

__device__ void copy_vectors(Order* to, const Order* from, unsigned first, unsigned end) {
  for (unsigned i = first + threadIdx.x; i < end; i += blockDim.x) {
    reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
  }
  __syncthreads();
}

// Most orders are short, and take one trip.
__device__ void load_order(Order& own, const Order* from, U64 tag) {
  constexpr unsigned first_trip = 8;
  copy_vectors(&own, from, 0, first_trip);
  if (own.tag == tag && own.vectors > first_trip) copy_vectors(&own, from, first_trip, own.vectors);
}

// Each side first says what it is about to do, and then looks at the other's word. So either this
// sees that a claim was withdrawn, or the peer sees that this is running, and waits.
__device__ void take_claims(Order& own) {
  if (threadIdx.x == 0) {
    *own.activity = own.tag;
    __threadfence_system();
  }
  __syncthreads();
  for (unsigned i = threadIdx.x; i < own.count; i += blockDim.x) {
    if (own.items[i].claim != nullptr && *own.items[i].claim != own.items[i].token)
      own.items[i].bytes = 0;
  }
  __syncthreads();
}

// A thread's look-ups wait for each other, and may cross the bus. So each thread first looks up one
// *piece* that a warp will move; only a piece that spans runs is found word by word.
__device__ void gather_pieces(const Side& to, const Side& from, U64 bytes, U64 tile, U64 tiles) {
  constexpr unsigned piece_words = 32, tile_words = step_threads * depth;
  constexpr unsigned tile_pieces = tile_words / piece_words, pieces = step_threads / 2;
  constexpr unsigned at_once = pieces / tile_pieces;
  __shared__ uint4* found[2][pieces];
  const U64 words = bytes / sizeof(uint4), stride = tiles * tile_words;
  for (U64 first = tile * tile_words; first < words;) {
    const unsigned piece = threadIdx.x % pieces;
    if (const U64 word = first + piece / tile_pieces * stride + piece % tile_pieces * piece_words;
        word < words) {
      const Side& side = threadIdx.x < pieces ? to : from;
      U64 hint = 0;
      const U64 at = word * sizeof(uint4), place = side.locate<false>(at, hint);
      const bool is_whole = side.run_left(at, hint) >= piece_words * sizeof(uint4);
      found[threadIdx.x / pieces][piece] = reinterpret_cast<uint4*>(is_whole ? place : 0);
    }
    __syncthreads();
#pragma unroll 1
    for (unsigned k = 0; k < at_once && first < words; ++k, first += stride) {
      const auto place_of = [&](const Side& side, uint4* const* starts, U64 i) {
        uint4* const start = starts[k * tile_pieces + i / piece_words];
        U64 hint = 0;
        return start != nullptr ? start + i % piece_words
                                : reinterpret_cast<uint4*>(
                                      side.locate<false>((first + i) * sizeof(uint4), hint));
      };
      move_words<uint4>(
          words - first < tile_words ? words - first : tile_words, 0, 1,
          [&](U64 i) { return load_once(place_of(from, found[1], i)); },
          [&](U64 i) { return place_of(to, found[0], i); });
    }
    __syncthreads();
  }
}

// Also outside a step, for a table that lies across the bus.
__global__ void __launch_bounds__(step_threads)
    gather_by_pieces(const __grid_constant__ Side to, const __grid_constant__ Side from,
                     U64 bytes) {
  gather_pieces(to, from, bytes, blockIdx.x, gridDim.x);
}

__device__ void copy_tile(const Order& own, unsigned tile) {
  if (own.word != 0) {
    const auto& [whole, to, from, uploads] = own.scatter;
    if (own.word == 16) gather_pieces(to, from, whole.bytes, tile, own.tiles);
    if (own.word == 8) gather_words<U64, false>(to, from, whole.bytes, tile, own.tiles);
    if (own.word == 4) gather_words<unsigned, false>(to, from, whole.bytes, tile, own.tiles);
    if (own.word == 2) gather_words<short, false>(to, from, whole.bytes, tile, own.tiles);
    if (own.word == 1) gather_words<char, false>(to, from, whole.bytes, tile, own.tiles);
    return;
  }
  unsigned i = 0;
  for (unsigned past = own.count; i + 1 < past;) {
    const unsigned middle = (i + past) / 2;
    (own.items[middle].first_tile <= tile ? i : past) = middle;
  }
  const Item& item = own.items[i];
  const unsigned end = i + 1 < own.count ? own.items[i + 1].first_tile : own.tiles;
  copy_run(item.to, item.from, item.bytes, tile - item.first_tile, end - item.first_tile);
}

// Blocks with fixed shares would drift apart, and the memory is 5% faster while they stay close.
__device__ void carry_out(const Order& own, unsigned share, StepCounts* counts) {
  __shared__ unsigned next[2];
  const bool takes_next = own.shares > 1 && own.tiles > 2 * own.shares;
  for (unsigned tile = share, turn = 0; tile < own.tiles; turn ^= 1) {
    const unsigned taken = takes_next && threadIdx.x == 0 ? atomicAdd(&counts->tiles_taken, 1U) : 0;
    copy_tile(own, tile);
    if (takes_next) {
      if (threadIdx.x == 0) next[turn] = taken;
      __syncthreads();
      tile = next[turn];
    }
    tile += own.shares;
  }
}

__device__ unsigned await_host(const volatile StepWords* words, unsigned round) {
  for (;; __nanosleep(500)) {
    const unsigned go = words->go;
    if (go / 2 >= round) return has_work;
    if (go % 2 != 0 && words->ended + 1 == round) return is_last;
  }
}

__device__ unsigned await_leader(const volatile StepCounts* counts, unsigned round) {
  for (;; __nanosleep(100)) {
    const unsigned word = counts->published;
    if (const unsigned news = word ^ round << news_bits; word != 0 && news < 1 << news_bits)
      return news;
  }
}

// The first block to run leads: only it crosses the bus, and it leaves the order in `shared_order`
// for the others. One that `stays` has a round for each order, until the host lets it go.
__global__ void __launch_bounds__(step_threads, 2)
    step(volatile StepWords* words, StepCounts* counts, const Order* order, Order* shared_order,
         U64 first_tag, unsigned first_round, unsigned stays) {
  __shared__ Order own;
  __shared__ unsigned share, news;
  const bool is_first_thread = threadIdx.x == 0;
  if (is_first_thread) share = gridDim.x > 1 ? atomicAdd(&counts->blocks, 1U) : 0;
  for (unsigned round = first_round;; ++round) {
    const U64 tag = first_tag + (round - first_round);
    if (is_first_thread) {
      news = share != 0   ? await_leader(counts, round)
             : stays != 0 ? await_host(words, round)
                          : has_work | is_last;
      if (share == 0 && (news & has_work) != 0) words->begun = round;
      share == 0 ? __threadfence_system() : __threadfence();
    }
    __syncthreads();
    unsigned told = news;
    if ((told & has_work) != 0) {
      load_order(own, share == 0 ? order : shared_order, tag);
      if (own.tag != tag) told &= ~has_work;
    }
    const bool works = (told & has_work) != 0;
    if (share == 0) {
      if (works && own.activity != nullptr) take_claims(own);
#pragma unroll 1
      for (unsigned i = 0; works && own.word != 0 && i < 2; ++i) {
        const Item& table = own.scatter.uploads[i];
        copy_words<uint4>(table.to, table.from, table.bytes, 0, 1);
      }
      for (unsigned i = threadIdx.x; works && gridDim.x > 1 && i < own.vectors; i += blockDim.x)
        reinterpret_cast<uint4*>(shared_order)[i] = reinterpret_cast<const uint4*>(&own)[i];
      __syncthreads();
      if (is_first_thread && gridDim.x > 1) {
        __threadfence();
        static_cast<volatile StepCounts*>(counts)->published = round << news_bits | told;
      }
    }
    if (works && share < own.shares) carry_out(own, share, counts);
    __syncthreads();
    if (is_first_thread) {
      if (gridDim.x > 1) __threadfence();
      if (gridDim.x == 1 || atomicAdd(&counts->finished, 1U) + 1 == gridDim.x) {
        if (gridDim.x > 1) counts->finished = counts->tiles_taken = 0;
        if (gridDim.x > 1 && (told & is_last) != 0) counts->blocks = counts->published = 0;
        __threadfence_system();
        if (works && own.activity != nullptr) *own.activity = 0;
        words->ended = stays != 0 && (told & is_last) != 0 ? ~0U : round;
      }
    }
    if ((told & is_last) != 0) return;
  }
}

// One block, for an order of one tile that was known at the launch. With so little code it ends
// sooner than `step`. The memory of an order that was struck may be gone, its board too.
__global__ void __launch_bounds__(step_threads)
    short_step(volatile StepWords* words, const Order* order, U64 tag) {
  constexpr unsigned up_to_first_item = 5;
  __shared__ Order own;
  const unsigned round = static_cast<unsigned>(tag);
  if (threadIdx.x == 0) {
    words->begun = round;
    __threadfence_system();
  }
  __syncthreads();
  copy_vectors(&own, order, 0, up_to_first_item);
  const Item& item = own.items[0];
  const bool works = own.tag == tag && item.bytes != 0;
  const bool has_claim = works && own.activity != nullptr;
  if (has_claim) take_claims(own);
  if (works) copy_run(item.to, item.from, item.bytes, 0, 1);
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence_system();
    if (has_claim) *own.activity = 0;
    words->ended = round;
  }
}
