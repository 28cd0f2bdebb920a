#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <new>
#include <set>
#include <utility>

namespace peerlane {

/// The allocator of one node-based container, which keeps some freed nodes for the next insertions.
/// The heap is slow at this when one thread inserts and another erases.
template <class T>
class NodeCache {
 public:
  using value_type = T;  // NOLINT(readability-identifier-naming)

  NodeCache() = default;
  NodeCache(const NodeCache& /*other*/) noexcept {}
  template <class Other>
  NodeCache(const NodeCache<Other>& /*other*/) noexcept {}
  NodeCache& operator=(const NodeCache&) = delete;
  ~NodeCache() {
    while (spare_ != nullptr) ::operator delete(std::exchange(spare_, spare_->next));
  }

  T* allocate(std::size_t count) {
    if (count != 1 || spare_ == nullptr) return static_cast<T*>(::operator new(count * sizeof(T)));
    --count_;
    return reinterpret_cast<T*>(std::exchange(spare_, spare_->next));
  }

  void deallocate(T* node, std::size_t count) noexcept {
    if (count != 1 || count_ == max_spare) return ::operator delete(node);
    ++count_;
    spare_ = new (node) Spare{spare_};
  }

  friend bool operator==(const NodeCache& /*a*/, const NodeCache& /*b*/) noexcept { return true; }

 private:
  static constexpr std::size_t max_spare = 16384;

  struct Spare {
    Spare* next;
  };

  Spare* spare_ = nullptr;
  std::size_t count_ = 0;
};

template <class Key, class Value>
using CachedMap = std::map<Key, Value, std::less<>, NodeCache<std::pair<const Key, Value>>>;
template <class Key>
using CachedSet = std::set<Key, std::less<>, NodeCache<Key>>;

}  // namespace peerlane
