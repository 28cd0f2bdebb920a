#include "views/held_view.hpp"

namespace peerlane::detail {
namespace {

using Memories = Layout::Memories;

/// The addresses of `bytes`, if they lie in order without a gap.
std::optional<Extent> one_run(const Selection& bytes) {
  Extent run{bytes.rows_at(0).begin, bytes.rows_at(0).begin};
  while (run.size() < bytes.size()) {
    const Rows next = bytes.rows_at(run.size());
    if (next.begin != run.end) return {};
    run.end += next.width;
  }
  return run;
}

/// The one of `own` and `others` that holds all of `run`, or null.
std::shared_ptr<Memory> holder_of(Extent run, const std::shared_ptr<Memory>& own,
                                  const Memories* others) {
  if (own->extent.contains(run)) return own;
  const auto* const other = find_holder(run, others);
  return other != nullptr ? *other : nullptr;
}

/// Takes one of `all` for the buffer's own, and returns the others.
std::shared_ptr<const Memories> split_off(Memories all, std::shared_ptr<Memory>& own) {
  std::sort(all.begin(), all.end(), [](const auto& a, const auto& b) {
    return std::tie(a->extent.begin, a) < std::tie(b->extent.begin, b);
  });
  all.erase(std::unique(all.begin(), all.end()), all.end());
  own = std::move(all.back());
  all.pop_back();
  return all.empty() ? nullptr : std::make_shared<const Memories>(std::move(all));
}

}  // namespace

HeldView hold(std::shared_ptr<Memory> own, std::shared_ptr<const Memories> others,
              Selection bytes) {
  if (bytes.size() == 0) {
    const Address start = own->extent.begin;
    return {std::move(own), {start, start}, nullptr};
  }
  if (const std::optional<Extent> run = one_run(bytes)) {
    if (auto holder = holder_of(*run, own, others.get())) return {std::move(holder), *run, nullptr};
  }
  // An operation holds each allocation, so a small part of a long list keeps only its own.
  if (others && bytes.runs() < others->size() / 2) {
    Memories holders;
    bytes.for_each_run([&](Extent run) { holders.push_back(holder_of(run, own, others.get())); });
    others = split_off(std::move(holders), own);
    // No pattern reaches outside the allocations of a view that has it.
    ViewBuilder own_runs(~std::uint64_t{0});
    own_runs.add(bytes, false);
    bytes = std::move(own_runs).finish();
  }
  const Extent range = bytes.range;
  return {std::move(own), range,
          std::make_shared<const Layout>(std::move(bytes), std::move(others))};
}

void Concatenation::add(const std::shared_ptr<Memory>& memory, View view) {
  if (view.extent.empty()) return;
  const auto* const others = view.layout != nullptr ? view.layout->others.get() : nullptr;
  builder_.add(view.selection(), others == nullptr && view.memory == previous_);
  if (view.memory != previous_) memories_.push_back(memory);
  if (others != nullptr) memories_.insert(memories_.end(), others->begin(), others->end());
  previous_ = others == nullptr ? view.memory : nullptr;
}

HeldView Concatenation::finish() && {
  std::shared_ptr<Memory> own;
  auto others = split_off(std::move(memories_), own);
  return hold(std::move(own), std::move(others), std::move(builder_).finish());
}

}  // namespace peerlane::detail
