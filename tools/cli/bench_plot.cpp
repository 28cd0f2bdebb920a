#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "tools/bench/sizes.hpp"
#include "tools/cli/bench_table.hpp"

namespace peerlane::cli {
namespace {

using Curve = std::map<std::uint64_t, double>;

constexpr double left = 70;
constexpr double right = 690;
constexpr double top = 50;
constexpr double bottom = 410;
constexpr std::array colours{"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                             "#e69f00", "#56b4e9", "#000000"};

std::string text(double x, double y, const char* anchor, std::string_view words,
                 const char* colour = "#000000") {
  std::string escaped;
  for (const char letter : words)
    escaped += letter == '<' ? "&lt;" : letter == '&' ? "&amp;" : std::string(1, letter);
  return fmt::format("<text x='{:.1f}' y='{:.1f}' text-anchor='{}' fill='{}'>{}</text>\n", x, y,
                     anchor, colour, escaped);
}

std::string grid_line(double x1, double y1, double x2, double y2) {
  return fmt::format("<path d='M{:.1f} {:.1f}L{:.1f} {:.1f}' stroke='#dddddd'/>\n", x1, y1, x2, y2);
}

/// Maps the logarithms from `low` to `high` onto the pixels from `start` to `end`.
struct Scale {
  double operator()(double value) const {
    return start + (std::log10(value) - low) / (high - low) * (end - start);
  }

  double low;
  double high;
  double start;
  double end;
};

}  // namespace

std::string plot_svg(std::span<const bench::Result> results, const std::string& title) {
  const bool rates = std::all_of(results.begin(), results.end(),
                                 [](const auto& result) { return result.bytes > 0; });
  std::map<std::string, Curve> curves;
  std::set<std::uint64_t> sizes;
  std::set<double> values;
  for (const bench::Result& result : results) {
    const std::uint64_t size =
        result.piece_bytes > 0 ? result.piece_bytes : std::max<std::uint64_t>(result.bytes, 1);
    const std::string name = result.pair ? fmt::format("{} {} to {}", result.name,
                                                       result.pair->first, result.pair->second)
                                         : result.name;
    const auto add = [&](const std::string& label, const bench::Samples& samples) {
      const double time = std::max(samples.percentile(50), 1e-6);
      values.insert(curves[label][size] =
                        rates ? static_cast<double>(result.bytes) / time / 1e3 : time);
    };
    add(name, result.own);
    add(fmt::format("{}: {}", name, result.baseline), result.bare);
    sizes.insert(size);
  }

  const Scale x{std::log10(static_cast<double>(*sizes.begin())) - 0.1,
                std::log10(static_cast<double>(*sizes.rbegin())) + 0.1, left, right};
  const Scale y{std::floor(std::log10(*values.begin())),
                std::floor(std::log10(*values.rbegin())) + 1, bottom, top};
  std::string svg = fmt::format(
      "<svg xmlns='http://www.w3.org/2000/svg' width='980' height='{}' font-family='sans-serif' "
      "font-size='12'>\n"
      "<rect width='100%' height='100%' fill='#ffffff'/>\n",
      std::max<std::size_t>(450, 70 + 18 * curves.size()));
  svg += text(left, 20, "start", title) + text(left - 8, top - 14, "end", rates ? "GB/s" : "µs");
  for (auto power = static_cast<int>(y.low); power <= y.high; ++power) {
    const double value = std::pow(10, power);
    svg += grid_line(left, y(value), right, y(value)) +
           text(left - 8, y(value) + 4, "end", fmt::format("{:g}", value));
  }
  for (const std::uint64_t size : sizes) {
    const double at = x(static_cast<double>(size));
    svg += grid_line(at, top, at, bottom) +
           text(at, bottom + 18, "middle", size > 1 ? bench::format_size(size) : "");
  }
  for (std::size_t i = 0; const auto& [label, curve] : curves) {
    const char* const colour = colours[i % colours.size()];
    std::string points;
    for (const auto& [size, value] : curve) {
      points += fmt::format("{:.1f},{:.1f} ", x(static_cast<double>(size)), y(value));
      svg += fmt::format("<circle cx='{:.1f}' cy='{:.1f}' r='3' fill='{}'/>\n",
                         x(static_cast<double>(size)), y(value), colour);
    }
    svg += fmt::format(
        "<polyline points='{}' fill='none' stroke='{}' stroke-width='2' stroke-dasharray='{}'/>\n",
        points, colour, label.find(':') == std::string::npos ? "none" : "5 3");
    svg += text(right + 15, top + 18 * static_cast<double>(i++), "start", label, colour);
  }
  return svg + "</svg>\n";
}

}  // namespace peerlane::cli
