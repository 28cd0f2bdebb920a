// The kernel of a captured send or receive. It follows copy.cu in one unit, and replay_words.hpp
// has the same structs, with their meaning.

struct GraphWords {
  unsigned has_failed, has_skipped, traps;
};

struct HalfWords {
  enum Phase : unsigned { idle, posted, arrived, running };

  U64 stage;
  unsigned char* partners_signal;
  unsigned phase, replays;
};

// What one replay has read of both.
struct Reading {
  HalfWords words;
  unsigned has_failed;
};

struct ReplayArguments {
  enum Parts : unsigned { begins = 1, copies = 2, ends = 4 };

  Side own;
  U64 bytes;
  volatile HalfWords* words;
  volatile unsigned char* signal;
  volatile GraphWords* graph;
  Reading* scratch;
  unsigned word, sends, parts, unused;
};

template <class Word>
__device__ void copy_scattered(const ReplayArguments& half, U64 stage) {
  U64 hint = 0;
  const auto own = [&](U64 i) {
    return reinterpret_cast<Word*>(half.own.locate<false>(i * sizeof(Word), hint));
  };
  const auto staged = [&](U64 i) { return reinterpret_cast<Word*>(stage) + i; };
  move_words<Word>(
      half.bytes / sizeof(Word), blockIdx.x, gridDim.x,
      [&](U64 i) { return *(half.sends != 0 ? own(i) : staged(i)); },
      [&](U64 i) { return half.sends != 0 ? staged(i) : own(i); });
}

__device__ void copy_staged(const ReplayArguments& half, U64 stage) {
  if (const U64 own = half.own.first; half.own.kind == Side::flat) {
    return copy_run(half.sends != 0 ? stage : own, half.sends != 0 ? own : stage, half.bytes,
                    blockIdx.x, gridDim.x);
  }
  if (half.word == 16) return copy_scattered<uint4>(half, stage);
  half.word >= 4 ? copy_scattered<unsigned>(half, stage) : copy_scattered<char>(half, stage);
}

// Each access is a trip across the bus, so three warps make theirs at once.
__device__ void begin_replay(const ReplayArguments& half, Reading& read) {
  if (threadIdx.x < sizeof(HalfWords) / sizeof(U64)) {
    const U64 word = reinterpret_cast<volatile U64*>(half.words)[threadIdx.x];
    memcpy(reinterpret_cast<U64*>(&read.words) + threadIdx.x, &word, sizeof word);
  }
  if (threadIdx.x == 32) read.has_failed = half.graph->has_failed;
  if (threadIdx.x == 64) {
    half.words->phase = HalfWords::running;
    __threadfence_system();
    *half.signal = 0;
  }
}

__device__ void end_replay(const ReplayArguments& half, const Reading& read) {
  __threadfence_system();
  if (read.has_failed != 0) {
    if (half.graph->traps != 0) __trap();
    half.graph->has_skipped = 1;
  } else {
    *static_cast<volatile unsigned char*>(read.words.partners_signal) = 1;
  }
  half.words->replays = read.words.replays + 1;
  __threadfence_system();
  half.words->phase = HalfWords::idle;
}

// It runs behind the half's gate: as one block that has all the parts, or as a launch for each.
__global__ void __launch_bounds__(512, 2) replay(const __grid_constant__ ReplayArguments half) {
  __shared__ Reading read;
  if ((half.parts & ReplayArguments::begins) != 0) {
    begin_replay(half, read);
  } else if (threadIdx.x == 0) {
    read = *half.scratch;
  }
  __syncthreads();
  if (half.parts == ReplayArguments::begins && threadIdx.x == 0) *half.scratch = read;
  if ((half.parts & ReplayArguments::copies) != 0 && read.has_failed == 0)
    copy_staged(half, read.words.stage);
  if ((half.parts & ReplayArguments::ends) == 0) return;
  __syncthreads();
  if (threadIdx.x == 0) end_replay(half, read);
}
