// Turns ASCII letters into capitals.
__global__ void transform(unsigned char* data, size_t count) {
  const size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
  if (i < count && data[i] >= 'a' && data[i] <= 'z') data[i] -= 'a' - 'A';
}
