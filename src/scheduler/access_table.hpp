#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "base/failure.hpp"
#include "scheduler/access.hpp"
#include "scheduler/layer_index.hpp"
#include "scheduler/run_table.hpp"

namespace peerlane::scheduler {

/// For each byte of one device: its last unfinished writer, its readers since, and whether it holds
/// a failure's mark. Pure.
///
/// Contiguous accesses go into a table of runs. A scattered one lies above that as a layer, which
/// costs the same for any number of pieces; so does a write that hides a part of a layer. Once
/// comparisons with a layer have cost as much as its runs would, it is broken up into them, unless
/// they are very many. So the time is at worst about linear in the pieces, however many accesses
/// are pending.
class AccessTable {
 public:
  [[nodiscard]] bool empty() const noexcept { return runs_.empty() && layers_.empty(); }
  /// If not, all that it knows goes by itself, as the accesses are removed.
  [[nodiscard]] bool may_have_marks() const noexcept { return ever_marked_ && !empty(); }

  /// Some mark in force within the access's bytes, or null.
  [[nodiscard]] Failure find_mark(const Access& access);

  /// Enters the newest access, and appends what must come before it. A write takes the place of the
  /// marks and accesses that it covers: later work reaches those through it.
  void add(Access& access, std::vector<Conflict>& conflicts);
  /// Appends the same, but enters nothing.
  void find_conflicts(const Access& access, std::vector<Conflict>& conflicts);
  void remove(Access& access);
  /// Whether a later access can still meet it: no write has taken its place.
  [[nodiscard]] static bool has(const Access& access) noexcept;

  /// Marks the bytes for which `access` still has the last word.
  void mark_written(Access& access, const Failure& mark);
  /// Sets or, with null, clears the mark, whatever becomes of the unfinished writers.
  void set_mark(const Area& area, const Failure& mark);

  /// Drops all that is known of memory that is being freed.
  void forget(Extent extent);

 private:
  using Layers = std::vector<Layer*>;  ///< Newest first.

  /// Returns the layers of writes that it meets. `overtakes` is as for `RunTable::note_readers`.
  Layers note_conflicts(const Access& access, const Area& area, bool overtakes,
                        std::vector<Conflict>& conflicts);
  void add_with_layers(Access& access, std::vector<Conflict>& conflicts);
  /// Those of `index` that have a byte of `area`.
  Layers meet(LayerIndex& index, const Area& area);
  /// The same, of the writes that are older than `layer`.
  Layers beneath(const Layer& layer);
  void push(Area area, Access* access, const Failure& mark);
  void drop(Layer& layer);
  void drop_if_idle(Layer& layer);
  void break_up_costly();
  void break_up(Layer& layer);

  RunTable runs_;
  bool ever_marked_ = false;
  std::map<std::uint64_t, Layer> layers_;  ///< By age.
  LayerIndex writes_;
  LayerIndex reads_;
  std::uint64_t age_ = 0;
  std::vector<std::uint64_t> costly_;  ///< Ages.
};

}  // namespace peerlane::scheduler
