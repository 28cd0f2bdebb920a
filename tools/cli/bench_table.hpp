// The benchmark's results for people.
#pragma once

#include <span>
#include <string>

#include "tools/bench/result.hpp"

namespace peerlane::cli {

void print_heading();
void print_row(const bench::Result& result);
/// For results that name their pair: bandwidth with a row for each sender, as nvbandwidth has it.
void print_matrices(std::span<const bench::Result> results, std::size_t devices);

/// Bandwidth, or else time, over the size, with a curve for each case and each baseline.
std::string plot_svg(std::span<const bench::Result> results, const std::string& title);

}  // namespace peerlane::cli
