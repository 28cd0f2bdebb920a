#include "scheduler/run_table.hpp"

#include <iterator>

#include "scheduler/mark.hpp"

namespace peerlane::scheduler {
namespace {

void note_writer(const RunTable::Segment& segment, const Access& later,
                 std::vector<Conflict>& conflicts) {
  if (segment.writer != nullptr)
    conflicts.push_back({segment.writer->operation, later.reads && segment.follows_writer});
}

}  // namespace

RunTable::Segments::iterator RunTable::split(Segments::iterator segment, Address at) {
  const auto upper = segments_.emplace_hint(std::next(segment), at, segment->second);
  segment->second.end = at;
  return upper;
}

auto RunTable::isolate(Extent extent) -> std::pair<Segments::iterator, Segments::iterator> {
  auto first = first_from(segments_, extent.begin);
  if (first != segments_.end() && first->first < extent.begin) first = split(first, extent.begin);
  auto last = first;
  for (; last != segments_.end() && last->first < extent.end; ++last) {
    if (last->second.end > extent.end) split(last, extent.end);
  }
  return {first, last};
}

void RunTable::disown(Segments::iterator segment) {
  if (Access* const writer = std::exchange(segment->second.writer, nullptr)) {
    writer->last_writer_of -= segment->second.end - segment->first;
  }
  segment->second.follows_writer = false;
}

Failure RunTable::find_mark(Extent extent) const {
  for (auto at = first_from(segments_, extent.begin);
       at != segments_.end() && at->first < extent.end; ++at) {
    if (is_in_force(at->second.mark)) return at->second.mark;
    if (at->second.end >= extent.end) break;
  }
  return {};
}

void RunTable::add(Access& access, std::vector<Conflict>& conflicts) {
  if (access.writes) {
    if (!readers_.empty()) note_readers({access.extent}, true, conflicts);
    return add_writer(access, conflicts);
  }
  for (auto at = first_from(segments_, access.extent.begin);
       at != segments_.end() && at->first < access.extent.end; ++at)
    note_writer(at->second, access, conflicts);
  add_reader(access);
}

void RunTable::note_readers(const Area& area, bool overtakes, std::vector<Conflict>& conflicts) {
  readers_.visit(area, [&](Extent read, ExtentIndex::Group& readers) {
    for (auto& reader : readers)
      conflicts.push_back({static_cast<Access&>(reader).operation, false});
    return overtakes && area.covers({read});
  });
}

void RunTable::add_writer(Access& access, std::vector<Conflict>& conflicts) {
  const Extent extent = access.extent;
  // The parts of a buffer mostly come in their order, and go in it.
  const bool is_last = segments_.empty() || segments_.rbegin()->second.end <= extent.begin;
  auto at = is_last ? segments_.end() : segments_.find(extent.begin);
  if (is_last) {
    at = segments_.emplace_hint(at, extent.begin, Segment{});
  } else if (at != segments_.end() && at->second.end == extent.end) {  // The same bytes again.
    note_writer(at->second, access, conflicts);
    disown(at);
  } else {
    const auto [first, last] = isolate(extent);
    for (at = first; at != last; ++at) {
      note_writer(at->second, access, conflicts);
      disown(at);
    }
    at = segments_.emplace_hint(segments_.erase(first, last), extent.begin, Segment{});
  }
  at->second = {extent.end, &access, true, {}};
  access.last_writer_of = extent.size();
}

void RunTable::remove(Access& access) {
  readers_.erase(access);
  if (access.last_writer_of == 0) return;
  auto at = segments_.begin();
  if (at->first < access.extent.begin) at = segments_.lower_bound(access.extent.begin);
  while (access.last_writer_of > 0) {
    const bool own = at->second.writer == &access;
    if (own) disown(at);
    at = own && !at->second.mark ? segments_.erase(at) : std::next(at);
  }
}

void RunTable::mark_written(Access& access, const Failure& mark) {
  std::uint64_t left = access.last_writer_of;
  for (auto at = segments_.lower_bound(access.extent.begin); left > 0; ++at) {
    Segment& segment = at->second;
    if (segment.writer != &access) continue;
    left -= segment.end - at->first;
    if (segment.follows_writer) segment.mark = mark;
  }
}

void RunTable::set_mark(Extent extent, const Failure& mark) {
  auto [at, last] = isolate(extent);
  for (Address done = extent.begin; done < extent.end;) {
    if (at == last || at->first > done) {
      at = segments_.emplace_hint(at, done,
                                  Segment{at == last ? extent.end : at->first, {}, {}, {}});
    }
    Segment& segment = at->second;
    done = segment.end;
    segment.follows_writer = false;
    segment.mark = mark;
    at = segment.writer == nullptr && !mark ? segments_.erase(at) : std::next(at);
  }
}

void RunTable::forget(Extent extent) {
  readers_.visit({extent}, [&](Extent read, ExtentIndex::Group&) { return extent.contains(read); });
  const auto [first, last] = isolate(extent);
  for (auto at = first; at != last; ++at) disown(at);
  segments_.erase(first, last);
}

}  // namespace peerlane::scheduler
