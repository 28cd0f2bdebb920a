// A node's buffers as its client holds them: at their real addresses, so that views are made and
// checked here as they are in one process, and reach the node only when they are used.
#pragma once

#include "client/link.hpp"
#include "runtime/service.hpp"

namespace peerlane::client {

/// Something that the node keeps until this ends.
class Handle {
 public:
  /// `owner` owns `link`.
  Handle(std::shared_ptr<detail::Service> owner, Link& link, std::uint64_t serial)
      : number(serial), owner_(std::move(owner)), link_(link) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    if (!owner_->forked()) link_.release(number);
  }

  const std::uint64_t number;

 private:
  std::shared_ptr<detail::Service> owner_;
  Link& link_;
};

struct RemoteMemory final : detail::Memory {
  RemoteMemory(const std::shared_ptr<detail::Service>& owner, Link& link, std::uint64_t serial,
               std::size_t index, Extent bytes, bool in_host_memory)
      : Memory(owner, index, bytes, in_host_memory), handle(owner, link, serial) {}

  [[nodiscard]] bool is_here() const noexcept override { return false; }
  /// `bytes` lie within it.
  [[nodiscard]] Ref ref_of(Extent bytes) const noexcept {
    return {handle.number, bytes.empty() ? 0 : bytes.begin - extent.begin, bytes.size()};
  }

  const Handle handle;
};

inline const RemoteMemory& remote_memory(detail::View view) {
  return static_cast<const RemoteMemory&>(*view.memory);
}

/// The first use of a scattered view makes it on the node, and throws what that refuses.
Ref ref_of(Link& link, detail::View view);

}  // namespace peerlane::client
