#include "runtime/access_table.hpp"

#include <iterator>

namespace peerlane::runtime {

template <class Map>
auto AccessTable::first_from(Map& segments, Address address) {
  auto at = segments.lower_bound(address);
  if (at == segments.begin() || (at != segments.end() && at->first == address)) return at;
  const auto before = std::prev(at);
  return before->second.end > address ? before : at;
}

AccessTable::Segments::iterator AccessTable::split(Segments::iterator segment, Address at) {
  const auto upper = segments_.emplace_hint(std::next(segment), at, segment->second);
  segment->second.end = at;
  return upper;
}

auto AccessTable::isolate(Extent extent) -> std::pair<Segments::iterator, Segments::iterator> {
  auto first = first_from(segments_, extent.begin);
  if (first != segments_.end() && first->first < extent.begin) first = split(first, extent.begin);
  auto last = first;
  for (; last != segments_.end() && last->first < extent.end; ++last) {
    if (last->second.end > extent.end) split(last, extent.end);
  }
  return {first, last};
}

void AccessTable::disown(Segments::iterator segment) {
  if (Access* const writer = std::exchange(segment->second.writer, nullptr)) {
    writer->last_writer_of -= segment->second.end - segment->first;
  }
  segment->second.follows_writer = false;
}

Failure AccessTable::find_mark(Extent extent) const {
  for (auto at = first_from(segments_, extent.begin);
       at != segments_.end() && at->first < extent.end; ++at) {
    if (at->second.mark || at->second.end >= extent.end) return at->second.mark;
  }
  return {};
}

void AccessTable::add(Access& access, std::vector<Conflict>& conflicts) {
  const Extent extent = access.extent;
  const auto after_writer = [&](const Segment& segment) {
    if (segment.writer == nullptr) return;
    conflicts.push_back({segment.writer->operation, access.reads && segment.follows_writer});
  };

  if (!access.writes) {
    for (auto at = first_from(segments_, extent.begin);
         at != segments_.end() && at->first < extent.end; ++at) {
      after_writer(at->second);
    }
    readers_.insert(access);
    return;
  }

  readers_.visit(extent, [&](Extent read, ExtentIndex::Group& readers) {
    for (auto& reader : readers)
      conflicts.push_back({static_cast<Access&>(reader).operation, false});
    return extent.contains(read);
  });
  auto at = segments_.find(extent.begin);
  if (at != segments_.end() && at->second.end == extent.end) {  // The same bytes again, as usual.
    after_writer(at->second);
    disown(at);
  } else {
    const auto [first, last] = isolate(extent);
    for (at = first; at != last; ++at) {
      after_writer(at->second);
      disown(at);
    }
    at = segments_.emplace_hint(segments_.erase(first, last), extent.begin, Segment{});
  }
  at->second = {extent.end, &access, true, {}};
  access.last_writer_of = extent.size();
}

void AccessTable::remove(Access& access) {
  readers_.erase(access);
  if (access.last_writer_of == 0) return;
  for (auto at = segments_.lower_bound(access.extent.begin); access.last_writer_of > 0;) {
    const bool own = at->second.writer == &access;
    if (own) disown(at);
    at = own && !at->second.mark ? segments_.erase(at) : std::next(at);
  }
}

void AccessTable::mark_written(Access& access, const Failure& mark) {
  std::uint64_t left = access.last_writer_of;
  for (auto at = segments_.lower_bound(access.extent.begin); left > 0; ++at) {
    Segment& segment = at->second;
    if (segment.writer != &access) continue;
    left -= segment.end - at->first;
    if (segment.follows_writer) segment.mark = mark;
  }
}

void AccessTable::set_mark(Extent extent, const Failure& mark) {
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

void AccessTable::forget(Extent extent) {
  readers_.visit(extent, [&](Extent read, ExtentIndex::Group&) { return extent.contains(read); });
  const auto [first, last] = isolate(extent);
  for (auto at = first; at != last; ++at) disown(at);
  segments_.erase(first, last);
}

}  // namespace peerlane::runtime
