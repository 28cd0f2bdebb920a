#include "scheduler/access_table.hpp"

#include <algorithm>

#include "scheduler/mark.hpp"

namespace peerlane::scheduler {
namespace {

/// So few runs are cheaper than a layer.
constexpr std::uint64_t few_pieces = 4;
/// What entering and removing a run costs, in steps of a comparison.
constexpr std::uint64_t steps_per_run = 8;

/// To break up more would hold the lock for long, and take far more memory than the view.
constexpr std::uint64_t max_runs = 1 << 14;

bool is_costly(const Layer& layer) {
  return layer.spent / steps_per_run >= layer.area.pieces() && layer.area.pieces() <= max_runs;
}

/// Whether a byte that `one` and `other` share is hidden by none of `above`.
bool shows_through(const Area& one, const Area& other, std::span<Layer* const> above) {
  if (std::any_of(above.begin(), above.end(), [&](const Layer* layer) {
        return layer->area.covers(one) || layer->area.covers(other);
      }))
    return false;
  std::uint64_t steps = 0;
  for (Extent window = one.bounds;;) {
    const Extent run = first_common(one, other, window, steps);
    if (run.empty()) return false;
    window.begin = run.begin;
    for (const Layer* layer : above) {
      const Extent hidden = layer->area.first_in(run);
      if (hidden.begin == run.begin) window.begin = std::max(window.begin, hidden.end);
    }
    if (window.begin == run.begin) return true;
  }
}

std::vector<Access>& split_into_runs(Access& access) {
  std::vector<Access>& runs = access.make_extras().runs;
  access.area().for_each_run([&](Extent extent) {
    Access& run = runs.emplace_back();
    run.extent = extent;
    run.operation = access.operation;
    run.reads = access.reads;
    run.writes = access.writes;
  });
  return runs;
}

}  // namespace

Failure AccessTable::find_mark(const Access& access) {
  if (!ever_marked_) return {};
  if (!access.extras && layers_.empty()) return runs_.find_mark(access.extent);
  const Area area = access.area();
  const Layers above = meet(writes_, area);
  for (std::size_t i = 0; i < above.size(); ++i) {
    if (is_in_force(above[i]->mark) &&
        shows_through(area, above[i]->area, std::span(above).first(i)))
      return above[i]->mark;
  }
  Failure mark;
  runs_.find_segment(area, [&](Extent extent, const RunTable::Segment& segment) {
    if (is_in_force(segment.mark) && shows_through(area, {extent}, above)) mark = segment.mark;
    return mark != nullptr;
  });
  return mark;
}

void AccessTable::add(Access& access, std::vector<Conflict>& conflicts) {
  const Mask* const mask = access.extras ? access.extras->mask.get() : nullptr;
  if (mask == nullptr && layers_.empty()) return runs_.add(access, conflicts);
  if (mask != nullptr && mask->pieces() <= few_pieces) {
    for (Access& run : split_into_runs(access)) add(run, conflicts);
    return;
  }
  add_with_layers(access, conflicts);
  break_up_costly();
}

void AccessTable::find_conflicts(const Access& access, std::vector<Conflict>& conflicts) {
  note_conflicts(access, access.area(), false, conflicts);
  break_up_costly();
}

AccessTable::Layers AccessTable::note_conflicts(const Access& access, const Area& area,
                                                bool overtakes, std::vector<Conflict>& conflicts) {
  Layers above = meet(writes_, area);
  for (std::size_t i = 0; i < above.size(); ++i) {
    if (above[i]->access == nullptr) continue;
    conflicts.push_back(
        {above[i]->access->operation,
         access.reads && shows_through(area, above[i]->area, std::span(above).first(i))});
  }
  runs_.find_segment(area, [&](Extent extent, const RunTable::Segment& segment) {
    if (segment.writer != nullptr)
      conflicts.push_back({segment.writer->operation, access.reads && segment.follows_writer &&
                                                          shows_through(area, {extent}, above)});
    return false;
  });
  if (!access.writes) return above;
  runs_.note_readers(area, overtakes, conflicts);
  for (Layer* reader : meet(reads_, area)) {
    conflicts.push_back({reader->access->operation, false});
    if (overtakes && area.covers(reader->area)) drop(*reader);
  }
  return above;
}

void AccessTable::add_with_layers(Access& access, std::vector<Conflict>& conflicts) {
  Area area = access.area();
  const Layers above = note_conflicts(access, area, true, conflicts);
  if (!access.writes)
    return area.mask ? push(std::move(area), &access, {}) : runs_.add_reader(access);

  bool layered = area.mask != nullptr;
  for (Layer* layer : above) {
    if (area.covers(layer->area)) {
      drop(*layer);
    } else {
      layered = true;
    }
  }
  std::vector<Conflict> known;
  layered ? push(std::move(area), &access, {}) : runs_.add_writer(access, known);
}

void AccessTable::remove(Access& access) {
  runs_.remove(access);
  if (!access.extras) return;
  for (Access& run : access.extras->runs) remove(run);
  if (Layer* const layer = std::exchange(access.extras->layer, nullptr)) {
    layer->access = nullptr;
    layer->reads_only ? drop(*layer) : drop_if_idle(*layer);
  }
}

bool AccessTable::has(const Access& access) noexcept {
  if (access.last_writer_of > 0 || access.is_linked()) return true;
  return access.extras &&
         (access.extras->layer != nullptr ||
          std::any_of(access.extras->runs.begin(), access.extras->runs.end(), has));
}

void AccessTable::mark_written(Access& access, const Failure& mark) {
  if (!access.writes) return;
  ever_marked_ = true;
  runs_.mark_written(access, mark);
  if (!access.extras) return;
  for (Access& run : access.extras->runs) mark_written(run, mark);
  if (access.extras->layer != nullptr) access.extras->layer->mark = mark;
}

void AccessTable::set_mark(const Area& area, const Failure& mark) {
  if (area.bounds.empty()) return;
  ever_marked_ |= mark != nullptr;
  bool layered = area.mask != nullptr;
  for (Layer* layer : meet(writes_, area)) {
    if (layer->access == nullptr && area.covers(layer->area)) {
      drop(*layer);
    } else {
      layered = true;
    }
  }
  if (layered) {
    push(area, nullptr, mark);
    drop_if_idle(layers_.rbegin()->second);
  } else {
    runs_.set_mark(area.bounds, mark);
  }
  break_up_costly();
}

void AccessTable::forget(Extent extent) {
  runs_.forget(extent);
  if (layers_.empty()) return;
  for (LayerIndex* index : {&reads_, &writes_}) {
    for (Layer* layer : meet(*index, {extent})) {
      if (extent.contains(layer->area.bounds)) drop(*layer);
    }
  }
  set_mark({extent}, {});  // For a layer that lies in other memory too.
}

AccessTable::Layers AccessTable::meet(LayerIndex& index, const Area& area) {
  Layers found;
  index.visit(area, [&](Layer& layer) {
    const bool was_costly = is_costly(layer);
    if (!first_common(area, layer.area, area.bounds, layer.spent).empty()) found.push_back(&layer);
    if (!was_costly && is_costly(layer)) costly_.push_back(layer.age);
  });
  std::sort(found.begin(), found.end(),
            [](const Layer* a, const Layer* b) { return a->age > b->age; });
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

AccessTable::Layers AccessTable::beneath(const Layer& layer) {
  Layers older = meet(writes_, layer.area);
  std::erase_if(older, [&](const Layer* other) { return other->age >= layer.age; });
  return older;
}

void AccessTable::push(Area area, Access* access, const Failure& mark) {
  Layer& layer = layers_[++age_];

  layer.area = std::move(area);
  layer.age = age_;
  layer.reads_only = access != nullptr && !access->writes;
  layer.access = access;
  layer.mark = mark;
  if (access != nullptr) access->make_extras().layer = &layer;
  (layer.reads_only ? reads_ : writes_).insert(layer);
}

void AccessTable::drop(Layer& layer) {
  if (layer.access != nullptr) layer.access->extras->layer = nullptr;
  (layer.reads_only ? reads_ : writes_).erase(layer);
  layers_.erase(std::uint64_t{layer.age});
}

/// A layer without access or mark stays only while it hides something.
void AccessTable::drop_if_idle(Layer& layer) {
  if (layer.mark || !beneath(layer).empty()) return;
  if (!runs_.find_segment(layer.area, [](Extent, const RunTable::Segment&) { return true; }))
    drop(layer);
}

// The runs lie beneath every layer, so a layer can join them only after those beneath it. Until
// then, what it has cost counts against the oldest of those.
void AccessTable::break_up_costly() {
  for (const std::uint64_t age : std::exchange(costly_, {})) {
    const auto found = layers_.find(age);
    if (found == layers_.end()) continue;
    Layer& layer = found->second;
    const Layers older = layer.reads_only ? Layers{} : beneath(layer);
    if (older.empty()) {
      break_up(layer);
    } else {
      older.back()->spent += std::exchange(layer.spent, 0);
      if (is_costly(*older.back())) costly_.push_back(older.back()->age);
    }
  }
}

void AccessTable::break_up(Layer& layer) {
  if (layer.access == nullptr) {
    layer.area.for_each_run([&](Extent run) { runs_.set_mark(run, layer.mark); });
    return drop(layer);
  }
  std::vector<Conflict> known;
  for (Access& run : split_into_runs(*layer.access)) {
    layer.reads_only ? runs_.add_reader(run) : runs_.add_writer(run, known);
    if (layer.mark) runs_.mark_written(run, layer.mark);
    known.clear();
  }
  drop(layer);
}

}  // namespace peerlane::scheduler
