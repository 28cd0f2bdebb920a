#include "views/layout.hpp"

namespace peerlane::detail {
namespace {

/// The blocks of a view, which are worked out when something first asks about them.
class DeferredBlocks final : public Mask {
 public:
  explicit DeferredBlocks(Selection view) : exact_(std::move(view), nullptr) {}

  [[nodiscard]] Extent first_in(Extent window) const override { return area().first_in(window); }
  [[nodiscard]] std::uint64_t pieces() const override { return exact_.selection.runs(); }
  [[nodiscard]] std::uint64_t period() const override { return 0; }
  [[nodiscard]] Extent phase(std::uint64_t /*period*/) const override { return {}; }
  [[nodiscard]] const Mask& resolved() const override { return area().mask ? *area().mask : *this; }
  [[nodiscard]] bool equals(const Mask& other) const override {
    return area().mask && area().mask->equals(other);
  }
  [[nodiscard]] bool avoids(const Mask& other) const override {
    return area().mask && area().mask->avoids(other);
  }

 private:
  [[nodiscard]] const Area& area() const { return exact_.footprint(pieces()).area; }

  const Layout exact_;
};

/// Fewer blocks take little time anyway, and more would hold the scheduler's lock for long.
bool is_worth_deferring(const Selection& view) {
  return view.pattern && view.pattern->of_blocks && view.runs() >= 1024 && view.runs() <= 32768;
}

}  // namespace

const Area& Layout::area_to_read(std::uint64_t piece_limit) const {
  if (known_.load(std::memory_order_acquire) || !is_worth_deferring(selection))
    return footprint(piece_limit).area;
  const std::lock_guard lock(mutex_);
  if (!deferred_.mask) {
    const Pattern& table = *selection.pattern;
    deferred_ = {{table.origin + table.place_bounds.begin * table.unit,
                  table.origin + table.place_bounds.end * table.unit},
                 std::make_shared<const DeferredBlocks>(selection)};
  }
  return deferred_;
}

}  // namespace peerlane::detail
