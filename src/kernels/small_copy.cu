template <class Word>
__device__ void copy_words(char* to, const char* from, unsigned bytes) {
  for (unsigned i = threadIdx.x; i < bytes / sizeof(Word); i += blockDim.x) {
    reinterpret_cast<Word*>(to)[i] = reinterpret_cast<const Word*>(from)[i];
  }
}

// One block. Once all bytes are visible everywhere, it stores `value` in `flag`, in host memory.
__global__ void small_copy(char* to, const char* from, volatile unsigned long long* flag,
                           unsigned long long value, unsigned bytes) {
  const size_t alignment = reinterpret_cast<size_t>(to) | reinterpret_cast<size_t>(from) | bytes;
  if (alignment % 16 == 0) {
    copy_words<uint4>(to, from, bytes);
  } else if (alignment % 4 == 0) {
    copy_words<unsigned>(to, from, bytes);
  } else {
    copy_words<char>(to, from, bytes);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence_system();
    *flag = value;
  }
}
