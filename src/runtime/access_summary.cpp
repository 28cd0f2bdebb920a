#include "runtime/access_summary.hpp"

#include "scheduler/regions.hpp"

namespace peerlane::runtime {

using scheduler::Operation;
using scheduler::Region;

void Touched::add_to(Operation& operation, Region& region) const {
  operation.touch(region, area.bounds, reads, writes);
  if (area.mask) operation.accesses.back().make_extras().mask = area.mask;
}

void AccessSummary::add(const Operation& operation) {
  for (const bool reads : {true, false}) {
    for (const scheduler::Access& access : operation.accesses) {
      if (reads ? access.reads : access.writes) add(access, reads);
    }
  }
}

std::vector<Touched> AccessSummary::finish() const {
  std::vector<Touched> all;
  std::vector<std::vector<Extent>> runs;
  const auto append = [&](const Bytes& bytes, bool reads, bool writes) {
    for (const bool is_applications : {false, true}) {
      const Bytes part = is_applications ? bytes - pooled_ : bytes & pooled_;
      if (part.empty()) continue;
      all.push_back({{}, reads, writes, is_applications});
      runs.emplace_back();
      for (const Interval& run : part) runs.back().push_back({run.lower(), run.upper()});
    }
  };
  append(inputs_ - written_, true, false);
  append(inputs_ & written_, true, true);
  append(written_ - inputs_, false, true);
  for (std::size_t i = 0; Area & area : disjoint_areas(std::move(runs)))
    all[i++].area = std::move(area);
  return all;
}

void AccessSummary::add(const scheduler::Access& access, bool reads) {
  bool is_pooled = false;
  access.for_each_region([&](const Region& region) { is_pooled |= !region.is_applications; });
  access.area().for_each_run([&](Extent extent) {
    const Interval run(extent.begin, extent.end);
    if (is_pooled) pooled_ += run;
    if (!reads) {
      written_ += run;
    } else if (!contains(written_, run)) {
      inputs_ += Bytes(run) - written_;
    }
  });
}

}  // namespace peerlane::runtime
