// Kernels on their way from source to a context.
#pragma once

#include <peerlane/detail/argument.hpp>
#include <peerlane/kernel.hpp>
#include <peerlane/launch.hpp>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace peerlane::backend {

/// A source and the kernels that are wanted of it; `source.entry` is not used.
struct Unit {
  KernelSource source;
  std::vector<std::string> entries;
  /// Of a node's client, its number: it shares its modules with no other. Otherwise 0.
  std::uint64_t client = 0;
  /// If set, the compiler reads no file but the Toolkit's headers and those under these folders,
  /// which are absolute.
  std::optional<std::vector<std::string>> readable_folders{};
  /// Names that are no macros where the user's text begins, whatever the compiler predefines.
  std::vector<std::string> undefined{};
};

/// Machine code, or PTX, for one architecture.
struct Image {
  struct Entry {
    std::string symbol;
    /// For each parameter, `Parameter::type`, where the compiler has told what the code does not.
    std::optional<std::u32string> kinds{};
  };

  std::string code;
  std::vector<Entry> entries;
};

/// The bit of `Parameter::type` that says that a pointer or an array is one of scalars. Their size
/// is then in bits 18 to 23, and their `Element::Code` above that.
inline constexpr std::uint32_t of_scalars = 1 << 7;

/// A parameter that is a `Span` or a `TensorSpan`. src/jit/arguments.cuh sets these bits.
struct ArrayType {
  explicit ArrayType(std::uint32_t type)
      : rank(type >> 8 & 15),
        index_bytes((type >> 12 & 1) != 0 ? 8 : 4),
        checked((type >> 13 & 1) != 0),
        alignment(1U << (type >> 14 & 15)),
        element_bytes((type & of_scalars) != 0 ? type >> 18 & 63 : type >> 18) {}

  std::uint32_t rank;  ///< 0 for a `Span`.
  std::uint32_t index_bytes;
  bool checked;
  std::uint32_t alignment;
  std::uint32_t element_bytes;
};

struct Parameter {
  [[nodiscard]] detail::Kind kind() const noexcept {
    return static_cast<detail::Kind>(type & 0x7f);
  }
  // Known only of code that was compiled here.
  [[nodiscard]] bool is_bool() const noexcept { return type == ('o' | 1 << 8); }
  [[nodiscard]] bool is_struct() const noexcept { return type == ('o' | 1 << 9); }
  [[nodiscard]] detail::Element element() const noexcept {
    if ((type & of_scalars) == 0) return {};
    return {static_cast<std::uint8_t>(type >> 24), static_cast<std::uint8_t>(type >> 18 & 63)};
  }

  std::uint32_t offset = 0;
  std::uint32_t size = 0;
  /// A `detail::Kind`. Above that, a pointer has its `element`, an array that and its `ArrayType`,
  /// and others the bits of `is_bool` and `is_struct`.
  std::uint32_t type = 'o';
};

struct Geometry {
  [[nodiscard]] bool empty() const noexcept { return grid[0] == 0 || grid[1] == 0 || grid[2] == 0; }
  /// Whether it needs no launch attribute.
  [[nodiscard]] bool plain() const noexcept {
    return cluster[0] == 0 && !cooperative && !programmatic;
  }

  std::array<std::uint32_t, 3> grid{};
  std::array<std::uint32_t, 3> block{};
  std::uint32_t shared_bytes = 0;
  std::array<std::uint8_t, 3> cluster{};  ///< Zeros for none.
  bool cooperative = false;
  bool programmatic = false;
};

class Module;

/// One kernel of a module.
class Function {
 public:
  explicit Function(const Module& parent) : module(parent) {}
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  virtual ~Function() = default;

  // On a device with clusters or cooperative launch, for blocks like these:
  /// The most blocks in one cluster.
  [[nodiscard]] virtual std::uint64_t largest_cluster(Geometry /*geometry*/) const { return 1; }
  /// The most that can run at once.
  [[nodiscard]] virtual std::uint64_t resident_blocks(Geometry /*geometry*/) const { return 0; }

  const Module& module;
  std::vector<Parameter> parameters;
  std::uint32_t max_block_threads = 0;
  std::uint64_t max_dynamic_shared_bytes = 0;
  bool needs_cluster = false;
  std::optional<Dim3> own_cluster;  ///< Its `__cluster_dims__`.
};

/// Code loaded into one context. Destroying it may wait for that context's running kernels.
class Module : public std::enable_shared_from_this<Module> {
 public:
  Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  /// Calls a hook with the native handle, in the module's context. Throws if that is gone.
  virtual void call(const std::function<void(void*)>& hook) const = 0;

  /// In the order of the image's entries.
  std::vector<std::unique_ptr<const Function>> functions;
};

/// A kernel that the application has loaded: one of the two.
struct NativeKernel {
  CUfunc_st* function = nullptr;
  CUkern_st* kernel = nullptr;
};

}  // namespace peerlane::backend
