// What an application does with CUDA beside peerlane, on the real driver or the simulated one.
// Each object belongs to the primary context of one GPU, and throws `peerlane::Error`.
#pragma once

#include <peerlane/kernel.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace app {

bool has_primary_context(int gpu);
void* current_context();

/// Holds the GPU's primary context, and makes it this thread's current one.
class Context {
 public:
  explicit Context(int gpu);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  [[nodiscard]] int gpu() const { return gpu_; }

 private:
  int gpu_;
};

// These need a `Context` for their whole life.

using Handle = std::shared_ptr<void>;

Handle make_stream();
void synchronise(void* stream);

/// Captures `stream` into a graph, in the strictest mode, while `action` runs. False if something
/// spoiled the capture.
bool capture(void* stream, const std::function<void()>& action);

/// Captures as `capture` does, and keeps only the executable, as PyTorch does. Throws if the
/// capture is spoiled.
class Graph {
 public:
  Graph() = default;
  Graph(void* stream, const std::function<void()>& action);

  void replay(void* stream) const;

 private:
  Handle executable_;
};

/// Makes `stream` wait for what `other` holds, which may bring it into the other's capture.
void follow(void* stream, void* other);

/// `exportable` is VMM memory that other processes can map.
enum class Memory { plain, pool, vmm, exportable };

/// VMM memory is mappings of 2 MiB in a row, with 2 MiB more reserved but not mapped.
Handle allocate(const Context& context, Memory kind, std::uint64_t bytes);
/// Opens pool or VMM memory, of so many bytes, to another GPU.
void grant(void* memory, std::uint64_t bytes, int gpu);
// For all of the `exportable` memory of so many bytes: these keep its addresses.
void unmap(void* memory, std::uint64_t bytes);
void map_anew(const Context& context, void* memory, std::uint64_t bytes);

struct Code {
  std::string bytes;
  std::string symbol;
};
Code build(int gpu, const std::string& source, const std::string& entry,
           const std::string& target = "");

/// Loads it as a module, and unloads that.
void load(const Code& code);

bool has_function(void* module, const std::string& symbol);

/// Loaded for no context in particular, as the CUDA runtime loads its kernels.
struct Library {
  explicit Library(const Code& code);

  Handle owner;
  CUkern_st* kernel = nullptr;
};

class Kernel {
 public:
  Kernel(const Context& context, const std::string& source, const std::string& entry);

  [[nodiscard]] CUfunc_st* function() const { return function_; }

  /// One block of `threads`.
  template <class... Args>
  void launch(void* stream, unsigned threads, Args... args) const {
    launch_with(stream, threads, {&args...});
  }

 private:
  void launch_with(void* stream, unsigned threads, std::vector<void*> arguments) const;

  Handle module_;
  CUfunc_st* function_ = nullptr;
};

}  // namespace app
