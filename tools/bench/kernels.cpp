// Each built-in kernel on a matrix of f32, beside a bare copy that moves as many bytes.
#include <random>

#include "tools/bench/baseline.hpp"
#include "tools/bench/cases.hpp"
#include "tools/bench/reference.hpp"

namespace peerlane::bench {
namespace {

using reference::Numbers;

constexpr DataType f32 = DataType::f32;
constexpr std::uint64_t columns = 4096;
/// The matrix is one random band of rows, repeated, so that the reference need compute only that.
constexpr std::uint64_t band = 64;
/// Back to back, so that the time is the kernel's and not its launch's.
constexpr unsigned runs = 10;

constexpr const char* verify_text = R"(
__global__ void verify(const unsigned char* found, size_t count, bool half, const double* expected, size_t run, size_t period,
                       unsigned long long* wrong) {
  const size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
  if (i >= count) return;
  const double value = __uint_as_float(half ? unsigned(((const unsigned short*)found)[i]) << 16 : ((const unsigned*)found)[i]);
  const double right = expected[run == 0 ? i % period : i / run * period + i % period];
  if (!(fabs(value - right) <= (half ? 4e-3 : 1e-4) * fabs(right) + 2e-6)) atomicAdd(wrong, half ? 2ull : 4ull);
})";

class KernelBench {
 public:
  explicit KernelBench(const Setup& setup) : setup_(setup) {}

  void run() {
    const std::array unary_names{"identity", "negate", "abs",  "square", "reciprocal", "sqrt",
                                 "rsqrt",    "exp",    "log",  "sin",    "cos",        "tanh",
                                 "sigmoid",  "relu",   "gelu", "silu"};
    for (std::size_t i = 0; i < unary_names.size(); ++i) {
      const auto operation = static_cast<Unary>(i);
      Numbers expected = left_;
      for (double& value : expected) value = reference::apply(operation, value);
      row(unary_names[i], 2, out_, expected, [&] { builtins_.unary(operation, f32, x_, out_); });
    }
    const std::array binary_names{"add", "subtract", "multiply", "divide", "maximum", "minimum"};
    for (std::size_t i = 0; i < binary_names.size(); ++i) {
      const auto operation = static_cast<Binary>(i);
      Numbers expected = left_;
      for (std::size_t at = 0; at < expected.size(); ++at)
        expected[at] = reference::apply(operation, left_[at], right_[at]);
      row(binary_names[i], 3, out_, expected,
          [&] { builtins_.binary(operation, f32, x_, y_, out_); });
    }
    const Buffer halves = out_.slice(0, out_.size() / 2);
    row("cast_bf16", 1.5, halves, left_, [&] { builtins_.cast(f32, DataType::bf16, x_, halves); });

    reductions("sum", Reduction::sum);
    reductions("max", Reduction::max);
    reductions("min", Reduction::min);

    const Matrix matrix{rows_, columns};
    const Numbers weight(right_.begin(), right_.begin() + columns);
    const Buffer vector = y_.slice(0, columns * 4);
    row("softmax", 2, out_, reference::softmax({band, columns}, left_),
        [&] { builtins_.softmax(f32, matrix, x_, out_); });
    row("layer_norm", 2, out_, reference::norm(true, {band, columns}, left_, weight, weight, 1e-5),
        [&] { builtins_.layer_norm(f32, matrix, x_, out_, {.weight = vector, .bias = vector}); });
    row("rms_norm", 2, out_, reference::norm(false, {band, columns}, left_, weight, {}, 1e-5),
        [&] { builtins_.rms_norm(f32, matrix, x_, out_, {.weight = vector}); });
    row("transpose", 2, out_, reference::transpose({band, columns}, left_),
        [&] { builtins_.transpose(f32, matrix, x_, out_); });
  }

 private:
  static Numbers random_band(unsigned seed) {
    std::mt19937 random(seed);
    Numbers values(band * columns);
    for (double& value : values) value = std::uniform_real_distribution(0.125F, 4.0F)(random);
    return values;
  }

  [[nodiscard]] Buffer matrix_of(const Numbers& values) const {
    const std::vector<float> floats(values.begin(), values.end());
    const Buffer one = device_.allocate(std::as_bytes(std::span(floats)));
    Buffer all = device_.allocate(rows_ / band * one.size());
    for (std::uint64_t at = 0; at < all.size(); at += one.size())
      setup_.runtime.copy(one, all.slice(at, one.size()));
    return all;
  }

  void reductions(const std::string& name, Reduction operation) {
    for (const auto& [suffix, axis] : {std::pair("", Axis{1, rows_ * columns}),
                                       {"_axis0", {1, rows_, columns}},
                                       {"_axis1", {rows_, columns}}}) {
      const std::uint64_t bands = rows_ / band;
      const bool across_bands = axis.outer == 1;
      Numbers expected = reference::reduce(
          operation, across_bands ? Axis{1, axis.length / bands, axis.inner} : Axis{band, columns},
          left_);
      for (double& value : expected)
        value *= across_bands && operation == Reduction::sum ? static_cast<double>(bands) : 1;
      const Buffer results = out_.slice(0, axis.outer * axis.inner * 4);
      row(name + suffix, 1, results, expected,
          [&, along = axis] { builtins_.reduce(operation, f32, along, x_, results); });
    }
  }

  /// `passes` is how many matrices' worth of bytes the kernel must read and write.
  void row(const std::string& name, double passes, const Buffer& results, const Numbers& expected,
           const std::function<void()>& kernel) {
    const auto bytes = static_cast<std::uint64_t>(passes * static_cast<double>(x_.size()));
    const bool half = name == "cast_bf16";
    const bool transposed = name == "transpose";
    const std::uint64_t count = results.size() / (half ? 2 : 4);
    const Buffer right = device_.allocate(std::as_bytes(std::span(expected)));
    const Buffer wrong = device_.allocate(8);
    device_.fill(wrong, std::uint64_t{0});
    Result result{.name = name, .bytes = bytes, .baseline = "copy of as many bytes"};
    repeat(setup_.time_per_row / 5, {&result}, [&] {
      device_.fill(results, std::uint8_t{0xff});
      device_.sync();
      result.own.add(time_of([&] {
                       for (unsigned i = 0; i < runs; ++i) kernel();
                       device_.sync();
                     }),
                     runs);
      device_.launch(verify_, elementwise(count), in(results), count, half, in(right),
                     transposed ? rows_ : 0, transposed ? band : expected.size(), wrong);
      result.wrong_bytes = device_.read(wrong).get().as<std::uint64_t>()[0];
      result.bare.add(time_of([&] {
                        for (unsigned i = 0; i < runs; ++i) baseline_->copy(0, bytes / 2);
                        baseline_->wait();
                      }),
                      runs);
    });
    setup_.report(result);
  }

  const Setup& setup_;
  Device device_ = setup_.from();
  std::uint64_t rows_ = setup_.sizes.front() / (columns * 4 * band) * band;
  Builtins builtins_{device_};
  Kernel verify_ = device_.compile({.source = verify_text, .entry = "verify"});
  Numbers left_ = random_band(1);
  Numbers right_ = random_band(2);
  Buffer x_ = matrix_of(left_);
  Buffer y_ = matrix_of(right_);
  Buffer out_ = device_.allocate(x_.size());
  Buffer copy_source_ = device_.allocate(x_.size() / 2 * 3);
  Buffer copy_target_ = device_.allocate(copy_source_.size());
  Future<void> filled_ = device_.fill(copy_source_, 0x3f9d70a4);
  std::unique_ptr<CopyBaseline> baseline_ =
      copy_baseline(copy_source_, copy_target_, Route::direct);
};

}  // namespace

void run_kernels(const Setup& setup) {
  if (setup.sizes.size() != 1 || setup.sizes.front() % (columns * 4 * band) != 0) {
    throw Error(Errc::invalid_argument,
                "`bench kernels` takes one size of the matrix, a multiple of 1M");
  }
  KernelBench(setup).run();
}

}  // namespace peerlane::bench
