// The kernel's entry point, and what a host kernel may not use.

namespace __peerlane {

template <unsigned N, class First, class... Rest>
struct Pick : Pick<N - 1, Rest...> {};
template <class First, class... Rest>
struct Pick<0, First, Rest...> : Identity<First> {};
template <unsigned N, class... All>
using Nth = typename Pick<N, All...>::type;

template <auto Kernel, class Signature = decltype(Kernel)>
struct Launcher;

template <auto Kernel, class... A>
struct Launcher<Kernel, void (*)(A...)> {
  /// Each parameter at its natural alignment, as on a GPU. The spare one avoids an empty array.
  struct Layout {
    constexpr Layout() {
      [[maybe_unused]] unsigned i = 0, end = 0;
      ((end = (end + alignof(A) - 1) / alignof(A) * alignof(A),
        at[i++] = {end, sizeof(A), Kind<A>::type}, end += sizeof(A)),
       ...);
    }
    abi::Parameter at[sizeof...(A) + 1]{};
  };
  static constexpr Layout layout{};

  template <class T>
  static T load(const void* arguments, unsigned offset) {
    struct {
      char bytes[sizeof(T)];
    } raw;
    memcpy(&raw, static_cast<const char*>(arguments) + offset, sizeof raw);
    return __builtin_bit_cast(T, raw);
  }

  template <class... Loaded>
  static void run_threads(abi::Block* self, const Loaded&... values) {
    if constexpr (sizeof...(Loaded) < sizeof...(A)) {
      constexpr unsigned next = sizeof...(Loaded);
      run_threads(self, values..., load<Nth<next, A...>>(self->arguments, layout.at[next].offset));
    } else {
      const abi::Index size = self->size;
      const unsigned count = size.x * size.y * size.z;
      while (self->next_thread < count) {
        const unsigned thread = self->next_thread++;
        threadIdx = size.x == count ? uint3{thread, 0, 0}
                                    : uint3{thread % size.x, thread / size.x % size.y,
                                            thread / size.x / size.y};
        Kernel(values...);
      }
    }
  }

  static void run(abi::Block* self) {
    block = self;
    gridDim = {self->grid.x, self->grid.y, self->grid.z};
    blockDim = {self->size.x, self->size.y, self->size.z};
    blockIdx = {self->index.x, self->index.y, self->index.z};
    run_threads(self);
  }

  static constexpr abi::Entry entry{run, sizeof...(A), layout.at};
};

}  // namespace __peerlane

#define asm _Pragma("GCC error \"host devices do not support inline PTX\"") asm
#define __asm asm
#define __asm__ asm
#define __managed__ _Pragma("GCC error \"host devices do not support __managed__\"")
#define __cluster_dims__(...) _Pragma("GCC error \"host devices do not support clusters\"")
#define __activemask() \
  _Pragma("GCC error \"host devices do not support __activemask; pass an explicit mask\"") 0
