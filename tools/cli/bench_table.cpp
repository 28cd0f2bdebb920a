#include "tools/cli/bench_table.hpp"

#include <fmt/core.h>

#include <cstdio>

#include "tools/bench/sizes.hpp"

namespace peerlane::cli {
namespace {

constexpr std::string_view row_format =
    "{:<12} {:>16} {:<14} {:>10} {:>10} {:>8}  {:<22} {:>10} {:>7} {:>5}\n";

std::string number(double value) {
  return fmt::format("{:.{}f}", value, value < 0.1 ? 4 : value < 10 ? 3 : 1);
}

double gigabytes_per_second(const bench::Result& result) {
  return static_cast<double>(result.bytes) / result.own.percentile(50) / 1e3;
}

}  // namespace

void print_heading() {
  fmt::print(row_format, "case", "size", "route", "p50 us", "p99 us", "GB/s", "baseline", "p50 us",
             "x time", "wrong");
}

void print_row(const bench::Result& result) {
  const double own = result.own.percentile(50);
  const double bare = result.bare.percentile(50);
  std::string size = result.bytes > 0 ? bench::format_size(result.bytes) : "-";
  if (result.piece_bytes > 0)
    size = fmt::format("{} x {}", result.bytes / result.piece_bytes,
                       bench::format_size(result.piece_bytes));
  if (result.pair) size = fmt::format("{} {}>{}", size, result.pair->first, result.pair->second);
  fmt::print(
      row_format, result.name, size,
      result.route == "none" ? "-" : result.route + " " + result.mover, number(own),
      number(result.own.percentile(99)),
      result.bytes > 0 && result.name != "allocate" ? number(gigabytes_per_second(result)) : "-",
      result.baseline, number(bare), number(own / bare), result.wrong_bytes);
  for (const auto& [name, value] : result.figures) fmt::print("  {}: {:.9g}\n", name, value);
  std::fflush(stdout);
}

void print_matrices(std::span<const bench::Result> results, std::size_t devices) {
  std::map<std::pair<std::uint64_t, std::string>, std::vector<std::string>> matrices;
  for (const bench::Result& result : results) {
    if (!result.pair) continue;
    std::vector<std::string>& cells = matrices[{result.bytes, result.name}];
    cells.resize(devices * devices, "-");
    const auto [from, to] = *result.pair;
    cells[from * devices + to] = number(gigabytes_per_second(result));
    if (result.name == "both_ways") cells[to * devices + from] = cells[from * devices + to];
  }
  for (const auto& [key, cells] : matrices) {
    fmt::print("\n{}, {} in all: GB/s from the row's device to the column's\n    ", key.second,
               bench::format_size(key.first));
    for (std::size_t to = 0; to < devices; ++to) fmt::print("{:>9}", to);
    for (std::size_t i = 0; i < cells.size(); ++i) {
      if (i % devices == 0) fmt::print("\n{:>4}", i / devices);
      fmt::print("{:>9}", cells[i]);
    }
    fmt::print("\n");
  }
}

}  // namespace peerlane::cli
