// The bytes that a call names, and the memory that they lie in.
#pragma once

#include <peerlane/detail/argument.hpp>

#include <algorithm>
#include <memory>

#include "views/layout.hpp"
#include "views/manifest.hpp"

namespace peerlane::detail {

/// One allocation or wrap, alive while a `Buffer` refers to it.
class Memory {
 public:
  Memory(std::shared_ptr<Service> owner, std::size_t index, Extent bytes, bool visible)
      : service(std::move(owner)), device(index), extent(bytes), in_place(visible) {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  virtual ~Memory() = default;

  /// Whether its addresses are this process's.
  [[nodiscard]] virtual bool is_here() const noexcept { return true; }

  const std::shared_ptr<Service> service;
  const std::size_t device;
  const Extent extent;
  const bool in_place;  ///< Whether it is host memory, which that process can touch.
};

/// The one of `memories`, which may be null, that holds all of `run`; or null.
inline const std::shared_ptr<Memory>* find_holder(Extent run, const Layout::Memories* memories) {
  if (memories == nullptr) return nullptr;
  const auto past = std::partition_point(memories->begin(), memories->end(), [&](const auto& each) {
    return each->extent.begin <= run.begin;
  });
  // The first, unless they nest.
  const auto found = std::find_if(std::make_reverse_iterator(past), memories->rend(),
                                  [&](const auto& each) { return each->extent.contains(run); });
  return found != memories->rend() ? &*found : nullptr;
}

/// The bytes of a `Buffer`, borrowed for the length of a call.
struct View {
  Memory* memory = nullptr;
  Extent extent;  ///< As `Selection::range`.
  const Layout* layout = nullptr;
  const Manifest* manifest = nullptr;  ///< Of a half, if it knows more than its size.

  [[nodiscard]] Selection selection() const {
    return layout != nullptr ? layout->selection : Selection{extent};
  }
};

/// A launch argument with its buffer resolved: `touched.memory` is null for a plain value.
struct Operand {
  Kind kind = Kind::other;
  std::size_t size = 0;
  const void* value = nullptr;
  Extent passed{};
  View touched{};
  bool reads = false;
  bool writes = false;
  Element element{};
  const Tensor* tensor = nullptr;  ///< For its shape and strides.
};

}  // namespace peerlane::detail
