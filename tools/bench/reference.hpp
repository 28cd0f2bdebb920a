// The built-in kernels' results, in float64 and by plain loops, for the benchmark and the tests.
#pragma once

#include <peerlane/builtins.hpp>

#include <algorithm>
#include <cmath>
#include <vector>

namespace reference {

using peerlane::Binary;
using peerlane::Reduction;
using peerlane::Unary;
using Numbers = std::vector<double>;

inline double apply(Unary operation, double a) {
  switch (operation) {
    case Unary::identity: return a;
    case Unary::negate: return -a;
    case Unary::abs: return std::abs(a);
    case Unary::square: return a * a;
    case Unary::reciprocal: return 1 / a;
    case Unary::sqrt: return std::sqrt(a);
    case Unary::rsqrt: return std::pow(a, -0.5);
    case Unary::exp: return std::exp(a);
    case Unary::log: return std::log(a);
    case Unary::sin: return std::sin(a);
    case Unary::cos: return std::cos(a);
    case Unary::tanh: return std::tanh(a);
    case Unary::sigmoid: return (1 + std::tanh(a / 2)) / 2;
    case Unary::relu: return std::max(a, 0.0);
    case Unary::gelu: return a * std::erfc(-a / std::sqrt(2.0)) / 2;
    case Unary::silu: return a * apply(Unary::sigmoid, a);
  }
  return NAN;
}

inline double apply(Binary operation, double a, double b) {
  if (std::isnan(a) || std::isnan(b)) return NAN;
  switch (operation) {
    case Binary::add: return a + b;
    case Binary::subtract: return a - b;
    case Binary::multiply: return a * b;
    case Binary::divide: return a / b;
    case Binary::max: return std::max(a, b);
    case Binary::min: return std::min(a, b);
  }
  return NAN;
}

inline Numbers reduce(Reduction operation, peerlane::Axis axis, const Numbers& values) {
  const Binary step = operation == Reduction::sum   ? Binary::add
                      : operation == Reduction::max ? Binary::max
                                                    : Binary::min;
  Numbers results(axis.outer * axis.inner, step == Binary::add   ? 0
                                           : step == Binary::max ? -HUGE_VAL
                                                                 : HUGE_VAL);
  for (std::size_t i = 0; i < values.size(); ++i) {
    double& result = results[i / axis.inner / axis.length * axis.inner + i % axis.inner];
    result = apply(step, result, values[i]);
  }
  return results;
}

inline Numbers softmax(peerlane::Matrix matrix, Numbers values) {
  const Numbers tops = reduce(Reduction::max, {matrix.rows, matrix.columns}, values);
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = std::exp(values[i] - tops[i / matrix.columns]);
  const Numbers sums = reduce(Reduction::sum, {matrix.rows, matrix.columns}, values);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] /= sums[i / matrix.columns];
  return values;
}

/// Layer norm if `centred`, else RMS norm. `weight` and `bias` may be empty.
inline Numbers norm(bool centred, peerlane::Matrix matrix, Numbers values, const Numbers& weight,
                    const Numbers& bias, double epsilon) {
  const auto columns = static_cast<double>(matrix.columns);
  const Numbers sums = reduce(Reduction::sum, {matrix.rows, matrix.columns}, values);
  Numbers squares(matrix.rows);
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (centred) values[i] -= sums[i / matrix.columns] / columns;
    squares[i / matrix.columns] += values[i] * values[i];
  }
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] /= std::sqrt(squares[i / matrix.columns] / columns + epsilon);
    values[i] = values[i] * (weight.empty() ? 1 : weight[i % matrix.columns]) +
                (bias.empty() ? 0 : bias[i % matrix.columns]);
  }
  return values;
}

inline Numbers transpose(peerlane::Matrix matrix, const Numbers& values) {
  Numbers results(values.size());
  for (std::size_t i = 0; i < values.size(); ++i)
    results[i % matrix.columns * matrix.rows + i / matrix.columns] = values[i];
  return results;
}

}  // namespace reference
