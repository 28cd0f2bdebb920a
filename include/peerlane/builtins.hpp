#pragma once

#include <peerlane/buffer.hpp>
#include <peerlane/data_type.hpp>
#include <peerlane/device.hpp>
#include <peerlane/future.hpp>
#include <peerlane/stream.hpp>

#include <cstdint>
#include <memory>

namespace peerlane {

// Each of these may gain members.

enum class Unary {
  identity,
  negate,
  abs,
  square,
  reciprocal,
  sqrt,
  rsqrt,
  exp,
  log,
  sin,
  cos,
  tanh,
  sigmoid,
  relu,
  gelu,
  silu
};
enum class Binary { add, subtract, multiply, divide, max, min };
enum class Reduction { sum, max, min };

/// Row-major, without padding.
struct Matrix {
  std::uint64_t rows = 0;
  std::uint64_t columns = 0;
};

/// Any row-major tensor around one axis: the product of the sizes before it, its own, and the
/// product of those after it.
struct Axis {
  std::uint64_t outer = 1;
  std::uint64_t length = 0;
  std::uint64_t inner = 1;
};

struct NormOptions {
  Stream stream{};
  /// A value of the input's type for each column; or empty, for 1 and for 0.
  Buffer weight{};
  Buffer bias{};
  float epsilon = 1e-5F;
};

// NOLINTBEGIN(modernize-use-nodiscard): a future may be dropped

/// Ready kernels for one device. They compute in f32 whatever the type, and each is compiled when
/// first used and kept while a copy of this lives. Thread-safe.
///
/// Buffers are contiguous, aligned for their type, and of just the size that the shape says. An
/// output may be the very bytes of an input, except in a reduction or a transpose.
class Builtins {
 public:
  explicit Builtins(const Device& device);

  Future<void> unary(Unary operation, DataType type, const Buffer& in, const Buffer& out,
                     const Options& options = {}) const;
  Future<void> binary(Binary operation, DataType type, const Buffer& left, const Buffer& right,
                      const Buffer& out, const Options& options = {}) const;
  /// Rounds to nearest even.
  Future<void> cast(DataType from, DataType to, const Buffer& in, const Buffer& out,
                    const Options& options = {}) const;

  /// `out` is one f32. Of no values, it is 0, -infinity or infinity; a NaN wins.
  Future<void> reduce(Reduction operation, DataType type, const Buffer& in, const Buffer& out,
                      const Options& options = {}) const;
  /// `out` is `axis.outer` x `axis.inner` of f32.
  Future<void> reduce(Reduction operation, DataType type, Axis axis, const Buffer& in,
                      const Buffer& out, const Options& options = {}) const;

  // Over each row.
  Future<void> softmax(DataType type, Matrix matrix, const Buffer& in, const Buffer& out,
                       const Options& options = {}) const;
  Future<void> layer_norm(DataType type, Matrix matrix, const Buffer& in, const Buffer& out,
                          const NormOptions& options = {}) const;
  Future<void> rms_norm(DataType type, Matrix matrix, const Buffer& in, const Buffer& out,
                        const NormOptions& options = {}) const;

  /// `matrix` is the shape of `in`.
  Future<void> transpose(DataType type, Matrix matrix, const Buffer& in, const Buffer& out,
                         const Options& options = {}) const;

 private:
  class Library;

  std::shared_ptr<Library> library_;
};

// NOLINTEND(modernize-use-nodiscard)

}  // namespace peerlane
