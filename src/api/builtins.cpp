#include <peerlane/builtins.hpp>
#include <peerlane/shapes.hpp>

#include <map>
#include <mutex>

#include "api/handles.hpp"
#include "kernels/builtin_sources.hpp"

namespace peerlane {
namespace {

using detail::Handles;
using detail::named;
using kernels::size_of;

constexpr std::uint64_t widest_access = 16;

/// A buffer as an array of one type.
struct Array {
  const char* role;
  const Buffer& buffer;
  DataType type;

  [[nodiscard]] std::uint64_t count() const { return buffer.size() / size_of(type); }
  [[nodiscard]] Extent extent() const { return Handles::view(buffer).extent; }

  void expect(std::initializer_list<std::uint64_t> shape) const {
    if (!buffer.contiguous() || extent().begin % size_of(type) != 0) {
      raise(Errc::invalid_argument,
            "{} is strided, or not aligned to {} bytes; copy it to a buffer of its own", role,
            size_of(type));
    }
    std::uint64_t bytes =
        std::find(shape.begin(), shape.end(), 0) == shape.end() ? size_of(type) : 0;
    for (const std::uint64_t size : shape) {
      if (__builtin_mul_overflow(bytes, size, &bytes))
        raise(Errc::invalid_argument, "the size of {} overflows; check the shape", role);
    }
    if (bytes != buffer.size())
      raise(Errc::size_mismatch,
            "{} has {} bytes, and its shape and type need {}; slice it to that", role,
            buffer.size(), bytes);
  }

  void expect_apart(const Array& input, bool may_be_same) const {
    if (!extent().overlaps(input.extent()) || (may_be_same && extent() == input.extent())) return;
    raise(Errc::invalid_argument, "{} overlaps {}; write to other bytes", role, input.role);
  }
};

/// The elements of the widest access, if all arrays are aligned for it and it divides `run`;
/// else 1.
std::uint64_t pack_for(std::initializer_list<Array> arrays, std::uint64_t run = 0) {
  std::uint64_t pack = widest_access;
  for (const Array& array : arrays) pack = std::min(pack, widest_access / size_of(array.type));
  const auto aligned = [&](const Array& array) {
    return address_of(array.buffer.address()) % (pack * size_of(array.type)) == 0;
  };
  return run % pack == 0 && std::all_of(arrays.begin(), arrays.end(), aligned) ? pack : 1;
}

Shape on(Stream stream, Shape shape) {
  shape.stream = stream;
  return shape;
}

}  // namespace

class Builtins::Library {
 public:
  explicit Library(const Device& device) : device_(device), nothing_(device.allocate(0)) {}

  Future<void> elementwise(const kernels::Variant& variant, std::uint64_t pack, const Array& left,
                           const Array& right, const Array& to, Stream stream) {
    const std::uint64_t count = left.count();
    for (const Array& array : {left, right, to}) array.expect({count});
    for (const Array& input : {left, right}) to.expect_apart(input, true);
    const Shape shape{
        .grid = detail::blocks(detail::pieces(count, 512 * pack)), .block = 256, .stream = stream};
    return device_.launch(get(variant), shape, in(left.buffer), in(right.buffer), out(to.buffer),
                          count);
  }

  Future<void> unary(Unary operation, const Array& from, const Array& to, Stream stream) {
    const std::uint64_t pack = pack_for({from, to});
    return elementwise(kernels::unary(operation, from.type, to.type, pack), pack, from, from, to,
                       stream);
  }

  Future<void> reduce(Reduction operation, Axis axis, const Array& from, const Array& to,
                      Stream stream) {
    from.expect({axis.outer, axis.length, axis.inner});
    to.expect({axis.outer, axis.inner});
    to.expect_apart(from, false);
    Handles::view(to.buffer, device_);
    const bool columns = axis.inner != 1;
    const std::uint64_t pack = pack_for({from}, columns          ? axis.inner
                                                : axis.outer > 1 ? axis.length
                                                                 : 0);
    const Kernel kernel = get(kernels::reduce(operation, from.type, columns, pack));
    const auto shape_for = [&](std::uint64_t slices) {
      return columns ? axis_reduction(slices, axis.inner / pack)
                     : rowwise(slices, std::min<std::uint64_t>(axis.length / pack, 1024));
    };

    // Where there are too few results to occupy the device, the axis is split, and reduced twice.
    const std::uint64_t max =
        reduction(columns ? std::min<std::uint64_t>(axis.length, 1 << 24) * 32 : axis.length / 2)
            .grid.x;
    const std::uint64_t splits = std::clamp<std::uint64_t>(
        4096 / std::max<std::uint64_t>(shape_for(axis.outer).grid.x, 1), 1, max);
    const Buffer parts = splits == 1 ? to.buffer : device_.allocate(splits * to.buffer.size());
    Future<void> first =
        device_.launch(kernel, on(stream, shape_for(axis.outer * splits)), in(from.buffer),
                       out(parts), axis.outer, axis.length, axis.inner, splits);
    if (splits == 1) return first;
    // If it fails, so does the second, with it as the cause: `sync` need not throw it too.
    if (detail::Recording::of(*Handles::memory(parts)->service) == nullptr)
      Handles::completion(first).mark_seen();
    return reduce(operation, {axis.outer, splits, axis.inner}, {"the parts", parts, DataType::f32},
                  to, {});
  }

  Future<void> each_row(kernels::RowKind kind, DataType type, Matrix matrix, const Buffer& input,
                        const Buffer& output, const NormOptions& options) {
    const Array from{"the input", input, type};
    const Array to{"the output", output, type};
    const Array weight{"the weight", options.weight.size() > 0 ? options.weight : nothing_, type};
    const Array bias{"the bias", options.bias.size() > 0 ? options.bias : nothing_, type};
    for (const Array& array : {from, to}) array.expect({matrix.rows, matrix.columns});
    to.expect_apart(from, true);
    for (const Array& vector : {weight, bias}) {
      if (vector.buffer.size() > 0) vector.expect({matrix.columns});
      to.expect_apart(vector, false);
    }
    const std::uint64_t pack = pack_for({from, to, weight, bias}, matrix.columns);
    const Shape shape = rowwise(input.size() > 0 ? matrix.rows : 0, matrix.columns / pack);
    const Kernel kernel =
        get(kernels::each_row(kind, type, pack, matrix.columns / pack <= 4 * shape.block.x));
    return device_.launch(kernel, on(options.stream, shape), in(input), out(output),
                          in(weight.buffer), in(bias.buffer), matrix.rows, matrix.columns,
                          options.epsilon);
  }

  Future<void> transpose(Matrix matrix, const Array& from, const Array& to, Stream stream) {
    for (const Array& array : {from, to}) array.expect({matrix.rows, matrix.columns});
    to.expect_apart(from, false);
    return device_.launch(get(kernels::transpose(from.type)),
                          on(stream, tiled(matrix.rows, matrix.columns)), in(from.buffer),
                          out(to.buffer), matrix.rows, matrix.columns);
  }

 private:
  Kernel get(const kernels::Variant& variant) {
    const std::pair key(variant.entry, variant.formula);
    std::unique_lock lock(mutex_);
    if (const auto found = kernels_.find(key); found != kernels_.end()) return found->second;
    lock.unlock();
    const Kernel kernel = device_.compile(variant.source());
    lock.lock();
    return kernels_[key] = kernel;
  }

  Device device_;
  Buffer nothing_;  ///< A kernel gets it as a null pointer.
  std::mutex mutex_;
  std::map<std::pair<std::string, std::string_view>, Kernel> kernels_;
};

Builtins::Builtins(const Device& device) : library_(std::make_shared<Library>(device)) {}

Future<void> Builtins::unary(Unary operation, DataType type, const Buffer& in, const Buffer& out,
                             const Options& options) const {
  return named("unary", [&] {
    return library_->unary(operation, {"the input", in, type}, {"the output", out, type},
                           options.stream);
  });
}

Future<void> Builtins::cast(DataType from, DataType to, const Buffer& in, const Buffer& out,
                            const Options& options) const {
  return named("cast", [&] {
    return library_->unary(Unary::identity, {"the input", in, from}, {"the output", out, to},
                           options.stream);
  });
}

Future<void> Builtins::binary(Binary operation, DataType type, const Buffer& left,
                              const Buffer& right, const Buffer& out,
                              const Options& options) const {
  return named("binary", [&] {
    const Array first{"the left input", left, type};
    const Array second{"the right input", right, type};
    const Array to{"the output", out, type};
    const std::uint64_t pack = pack_for({first, second, to});
    return library_->elementwise(kernels::binary(operation, type, pack), pack, first, second, to,
                                 options.stream);
  });
}

Future<void> Builtins::reduce(Reduction operation, DataType type, const Buffer& in,
                              const Buffer& out, const Options& options) const {
  return reduce(operation, type, {.length = in.size() / size_of(type)}, in, out, options);
}

Future<void> Builtins::reduce(Reduction operation, DataType type, Axis axis, const Buffer& in,
                              const Buffer& out, const Options& options) const {
  return named("reduce", [&] {
    return library_->reduce(operation, axis, {"the input", in, type},
                            {"the output", out, DataType::f32}, options.stream);
  });
}

Future<void> Builtins::softmax(DataType type, Matrix matrix, const Buffer& in, const Buffer& out,
                               const Options& options) const {
  return named("softmax", [&] {
    return library_->each_row(kernels::RowKind::softmax, type, matrix, in, out,
                              {.stream = options.stream});
  });
}

Future<void> Builtins::layer_norm(DataType type, Matrix matrix, const Buffer& in, const Buffer& out,
                                  const NormOptions& options) const {
  return named("layer_norm", [&] {
    return library_->each_row(kernels::RowKind::layer_norm, type, matrix, in, out, options);
  });
}

Future<void> Builtins::rms_norm(DataType type, Matrix matrix, const Buffer& in, const Buffer& out,
                                const NormOptions& options) const {
  return named("rms_norm", [&] {
    return library_->each_row(kernels::RowKind::rms_norm, type, matrix, in, out, options);
  });
}

Future<void> Builtins::transpose(DataType type, Matrix matrix, const Buffer& in, const Buffer& out,
                                 const Options& options) const {
  return named("transpose", [&] {
    return library_->transpose(matrix, {"the input", in, type}, {"the output", out, type},
                               options.stream);
  });
}

}  // namespace peerlane
