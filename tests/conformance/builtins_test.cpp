// The built-in kernels against float64. They do not depend on the second device, so a suite of
// their own runs them once for each back end.
#include <bit>
#include <random>

#include "tests/support/rig.hpp"
#include "tools/bench/reference.hpp"

namespace {

using namespace test;
using pl::DataType;
using reference::Numbers;

TEST_SUITE_BEGIN("builtins");

constexpr std::array all_types{DataType::f32, DataType::f16, DataType::bf16};
constexpr std::array reductions{pl::Reduction::sum, pl::Reduction::max, pl::Reduction::min};

std::uint64_t size_of(DataType type) { return type == DataType::f32 ? 4 : 2; }

double decode(DataType type, std::uint32_t bits) {
  if (type != DataType::f16) return std::bit_cast<float>(type == DataType::f32 ? bits : bits << 16);
  const auto exponent = static_cast<int>(bits >> 10 & 31);
  const double fraction = bits & 1023;
  const double size = exponent == 31  ? (fraction == 0 ? HUGE_VAL : NAN)
                      : exponent == 0 ? std::ldexp(fraction, -24)
                                      : std::ldexp(1024 + fraction, exponent - 25);
  return bits >> 15 != 0 ? -size : size;
}

Numbers numbers_in(DataType type, const pl::Buffer& buffer) {
  const pl::Bytes bytes = buffer.device().read(buffer).get();
  Numbers numbers(bytes.size() / size_of(type));
  for (std::size_t i = 0; i < numbers.size(); ++i)
    numbers[i] = decode(
        type, type == DataType::f32 ? bytes.as<std::uint32_t>()[i] : bytes.as<std::uint16_t>()[i]);
  return numbers;
}

struct Bench : Pair {
  /// Of either sign and sizes from 1/8 to 8, `skew` elements off the alignment of a pack.
  pl::Buffer input(DataType type, std::uint64_t count, std::uint64_t skew = 0) {
    const unsigned fraction = type == DataType::f32 ? 23 : type == DataType::f16 ? 10 : 7;
    const std::uint64_t one = type == DataType::f16 ? 15 : 127;
    Data bytes;
    for (std::uint64_t i = 0; i < count + skew; ++i) {
      const std::uint64_t bits = random() % 2 << (size_of(type) * 8 - 1) |
                                 (one - 3 + random() % 6) << fraction | random() % (1U << fraction);
      for (std::uint64_t at = 0; at < size_of(type); ++at)
        bytes.push_back(static_cast<std::byte>(bits >> 8 * at));
    }
    return upload(a, bytes).slice(skew * size_of(type), count * size_of(type));
  }

  /// Runs `kernel(out)` into poisoned memory, and counts what differs, its neighbours included.
  template <class Kernel>
  [[nodiscard]] std::size_t wrong(DataType type, const Numbers& expected, double slack,
                                  Kernel kernel) const {
    const pl::Buffer whole = upload(a, repeated(expected.size() * size_of(type) + 32, 0x77));
    const pl::Buffer out = whole.slice(16, whole.size() - 32);
    kernel(out);
    const double precision = type == DataType::f32 ? 2e-5 : type == DataType::f16 ? 5e-4 : 4e-3;
    std::size_t count = holds(whole.strided({2}, {static_cast<std::int64_t>(out.size()) + 16}, 16),
                              repeated(32, 0x77))
                            ? 0
                            : 1;
    for (std::size_t i = 0; const double found : numbers_in(type, out)) {
      const double right = expected[i++];
      const bool close =
          found == right || (std::isnan(found) && std::isnan(right)) ||
          (std::isfinite(right) && std::abs(found - right) <= precision * std::abs(right) + slack);
      count += close ? 0 : 1;
    }
    return count;
  }

  std::mt19937_64 random{1};
  pl::Builtins builtins{a};
};

TEST_CASE_FIXTURE(Bench, "unary and binary operations") {
  for (const DataType type : all_types) {
    for (int number = 0; number <= static_cast<int>(pl::Unary::silu); ++number) {
      const auto one = static_cast<pl::Unary>(number);
      const auto two = static_cast<pl::Binary>(number % 6);
      for (const auto& [count, skew] :
           {std::pair(0U, 0U), {3U, 0U}, {9001U, 0U}, {1025U, number == 7 ? 1U : 0U}}) {
        INFO(static_cast<int>(type), " ", number);
        const pl::Buffer x = input(type, count, skew);
        const pl::Buffer y = input(type, count);
        Numbers ones = numbers_in(type, x);
        Numbers twos = numbers_in(type, y);
        for (std::size_t i = 0; i < count; ++i) twos[i] = reference::apply(two, ones[i], twos[i]);
        for (double& value : ones) value = reference::apply(one, value);
        CHECK(wrong(type, ones, 1e-6,
                    [&](const auto& out) { builtins.unary(one, type, x, out); }) == 0);
        CHECK(wrong(type, twos, 0,
                    [&](const auto& out) { builtins.binary(two, type, x, y, out); }) == 0);
      }
    }
  }
}

TEST_CASE_FIXTURE(Bench, "casts round to nearest even, and keep what is special") {
  for (const DataType from : all_types) {
    const pl::Buffer x = input(from, 4099);
    for (const DataType to : all_types)
      CHECK(wrong(to, numbers_in(from, x), 0,
                  [&](const auto& out) { builtins.cast(from, to, x, out); }) == 0);
  }
  const pl::Buffer x = upload(a, std::vector<float>{2049, 2051, 257, 259, 1e9, -HUGE_VALF,
                                                    std::bit_cast<float>(0x7f800001)});
  const pl::Buffer y = a.allocate(x.size() / 2);
  for (const auto& [type, expected] :
       {std::pair(DataType::f16, Numbers{2048, 2052, 257, 259, HUGE_VAL, -HUGE_VAL}),
        {DataType::bf16, {2048, 2048, 256, 260, 998244352, -HUGE_VAL}}}) {
    builtins.cast(DataType::f32, type, x, y);
    CHECK(numbers_in(type, y.slice(0, 12)) == expected);
    CHECK(std::isnan(numbers_in(type, y)[6]));
  }
}

TEST_CASE_FIXTURE(Bench, "reductions, in full and along an axis") {
  for (const DataType type : all_types) {
    for (const pl::Axis axis : {pl::Axis{1, 0, 1},
                                {1, 5, 1},
                                {1, 100'003, 1},
                                {0, 4, 4},
                                {3, 0, 5},
                                {2, 3, 0},
                                {3, 20'001, 1},
                                {66'000, 3, 1},
                                {2, 1031, 264},
                                {3, 17, 35},
                                {1, 2, 70'001}}) {
      const pl::Buffer x = input(type, axis.outer * axis.length * axis.inner);
      const Numbers values = numbers_in(type, x);
      for (const pl::Reduction operation : reductions) {
        if (axis.outer > 65535 && (type != DataType::f32 || operation != pl::Reduction::sum))
          continue;
        INFO(static_cast<int>(type), " ", static_cast<int>(operation), " ", axis.length);
        const double slack = operation == pl::Reduction::sum ? 1e-5 * std::sqrt(axis.length) : 0;
        CHECK(wrong(DataType::f32, reference::reduce(operation, axis, values), slack,
                    [&](const auto& out) {
                      axis.outer == 1 && axis.inner == 1
                          ? builtins.reduce(operation, type, x, out)
                          : builtins.reduce(operation, type, axis, x, out);
                    }) == 0);
      }
    }
  }
  const pl::Buffer x = input(DataType::f32, 30'000);
  a.fill(x.slice(40'000, 4), NAN);
  for (const pl::Reduction operation : reductions)
    CHECK(wrong(DataType::f32, {NAN}, 0,
                [&](const auto& out) { builtins.reduce(operation, DataType::f32, x, out); }) == 0);
}

TEST_CASE_FIXTURE(Bench, "softmax, the norms and transpose") {
  for (const DataType type : all_types) {
    for (const pl::Matrix matrix : {pl::Matrix{0, 8},
                                    {8, 0},
                                    {1, 1},
                                    {67, 131},
                                    {5, 4096},
                                    {2, 5001},
                                    {2, 40'000},
                                    {66'000, 3}}) {
      if (matrix.rows > 65535 && type != DataType::f32) continue;
      INFO(static_cast<int>(type), " ", matrix.rows, " x ", matrix.columns);
      const pl::Buffer x = input(type, matrix.rows * matrix.columns);
      const pl::NormOptions options{.weight = input(type, matrix.columns),
                                    .bias = input(type, matrix.columns),
                                    .epsilon = 0.25F};
      const Numbers values = numbers_in(type, x);
      const Numbers weight = numbers_in(type, options.weight);
      CHECK(wrong(type, reference::transpose(matrix, values), 0,
                  [&](const auto& out) { builtins.transpose(type, matrix, x, out); }) == 0);
      CHECK(wrong(type, reference::softmax(matrix, values), type == DataType::f16 ? 6e-8 : 0,
                  [&](const auto& out) { builtins.softmax(type, matrix, x, out); }) == 0);
      CHECK(
          wrong(type,
                reference::norm(true, matrix, values, weight, numbers_in(type, options.bias), 0.25),
                2e-5,
                [&](const auto& out) { builtins.layer_norm(type, matrix, x, out, options); }) == 0);
      CHECK(wrong(type, reference::norm(false, matrix, values, {}, {}, 1e-5), 0,
                  [&](const auto& out) {
                    rt.copy(x, out);
                    builtins.rms_norm(type, matrix, out, out);
                  }) == 0);
    }
  }
}

TEST_CASE_FIXTURE(Bench, "large values neither overflow a softmax nor cancel a variance") {
  const Numbers values{10000, 10001, 10002, 10001};
  const pl::Buffer x = upload(a, std::vector<float>(values.begin(), values.end()));
  CHECK(wrong(DataType::f32, reference::softmax({1, 4}, values), 0, [&](const auto& out) {
          builtins.softmax(DataType::f32, {1, 4}, x, out);
        }) == 0);
  CHECK(wrong(DataType::f32, reference::norm(true, {1, 4}, values, {}, {}, 1e-5), 0,
              [&](const auto& out) {
                builtins.layer_norm(DataType::f32, {1, 4}, x, out);
              }) == 0);
}

TEST_CASE_FIXTURE(Bench, "what does not fit is refused, and a failure is one failure") {
  const pl::Buffer x = a.allocate(400'000);
  const auto f32 = DataType::f32;
  CHECK_FAILS(builtins.cast(f32, DataType::f16, x, x), size_mismatch, "cast", "400000", "200000");
  CHECK_FAILS(builtins.unary(pl::Unary::abs, f32, x.slice(0, 6), a.allocate(6)), size_mismatch);
  CHECK_FAILS(builtins.unary(pl::Unary::abs, f32, x.slice(2, 8), a.allocate(8)), invalid_argument,
              "aligned");
  CHECK_FAILS(builtins.unary(pl::Unary::abs, f32, x.slice(0, 8), x.slice(4, 8)), invalid_argument,
              "overlaps");
  CHECK_FAILS(builtins.transpose(f32, {100, 1000}, x, x), invalid_argument, "overlaps");
  CHECK_FAILS(builtins.softmax(f32, {1UL << 40, 1UL << 40}, x, x), invalid_argument, "overflows");
  CHECK_FAILS(builtins.rms_norm(f32, {100, 1000}, x, x, {.weight = a.allocate(8)}), size_mismatch,
              "weight");
  CHECK_FAILS(builtins.reduce(pl::Reduction::sum, f32, x, b.allocate(4)), invalid_argument,
              "device 1");
  CHECK(rt.stats().pending + rt.stats().succeeded == 0);

  CHECK_FAILS(a.receive(1, x, {.timeout = 0s}).get(), timeout);
  CHECK_FAILS(builtins.reduce(pl::Reduction::sum, f32, x, a.allocate(4)).get(), dependency_failed);
  CHECK_NOTHROW(a.sync());
}

TEST_CASE_FIXTURE(Bench, "a plan holds a reduction of two launches") {
  const pl::Buffer x = a.allocate(400'000);
  const pl::Buffer sum = a.allocate(4);
  const pl::Plan plan =
      rt.record([&] { builtins.reduce(pl::Reduction::sum, DataType::f32, x, sum); });
  for (const float value : {1.0F, 2.0F}) {
    a.fill(x, value);
    plan.run();
    CHECK(download<float>(sum) == std::vector{value * 100'000});
  }
}

TEST_CASE_FIXTURE(Bench, "more than 2^32 elements") {
  if (a.info().name == "host" || a.info().memory_bytes < 32 * kib * mib)
    return skip("it needs a GPU of 32 GiB");
  const auto type = DataType::bf16;
  const pl::Matrix matrix{66'001, 66'000};
  const std::uint64_t count = matrix.rows * matrix.columns;
  const pl::Buffer x = a.allocate(2 * count);
  const pl::Buffer y = a.allocate(2 * count);
  const pl::Buffer tail = input(type, matrix.columns);
  const Numbers last = numbers_in(type, tail);
  const auto last_row = [&](const pl::Buffer& of) {
    return of.slice(of.size() - tail.size(), tail.size());
  };
  a.fill(x, 0);
  rt.copy(tail, last_row(x));
  const auto ends_with = [&](const Numbers& expected, const pl::Buffer& view) {
    return wrong(type, expected, 2e-5, [&](const auto& out) { rt.copy(view, out); }) == 0;
  };

  builtins.binary(pl::Binary::max, type, x, x, y);
  CHECK(ends_with(last, last_row(y)));
  builtins.softmax(type, matrix, x, y);
  CHECK(ends_with(reference::softmax({1, matrix.columns}, last), last_row(y)));
  builtins.layer_norm(type, matrix, x, y);
  CHECK(ends_with(reference::norm(true, {1, matrix.columns}, last, {}, {}, 1e-5), last_row(y)));
  builtins.transpose(type, matrix, x, y);
  CHECK(ends_with(last, y.strided({matrix.columns}, {2 * 66'001}, 2, 2 * 66'000)));
  CHECK(wrong(DataType::f32, reference::reduce(pl::Reduction::sum, {1, last.size()}, last), 1e-2,
              [&](const auto& out) { builtins.reduce(pl::Reduction::sum, type, x, out); }) == 0);
  CHECK(wrong(DataType::f32, last, 0, [&](const auto& out) {
          builtins.reduce(pl::Reduction::sum, type, {1, matrix.rows, matrix.columns}, x, out);
        }) == 0);
}

TEST_CASE("the shapes stay within a grid's limits") {
  CHECK((pl::reduction(0).grid.x == 1 && pl::reduction(4097).grid.x == 2 &&
         pl::reduction(~0UL).grid.x == 4096));
  CHECK((pl::rowwise(7, 129).block.x == 64 && pl::rowwise(~0UL, ~0UL).block.x == 1024 &&
         pl::rowwise(~0UL, 1).grid.x == 0x7fffffff));
  CHECK((pl::tiled(65, 129).grid.x == 6 && pl::tiled(0, 9).grid.x == 0 &&
         pl::tiled(~0UL, ~0UL).grid.x == 0x7fffffff));
  CHECK(
      (pl::axis_reduction(100'000, 33).grid.x == 200'000 && pl::axis_reduction(1, 1).block.y == 8));
}

TEST_SUITE_END();

}  // namespace
