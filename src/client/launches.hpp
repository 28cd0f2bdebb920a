#pragma once

#include <boost/unordered/unordered_flat_set.hpp>

#include "client/remote_memory.hpp"

namespace peerlane::client {

/// Kernels on the node.
///
/// Only the node can tell whether a launch fits its kernel, and a call must throw if it does not.
/// So the first launch of each *form*, which is all of it but its values and addresses, waits for
/// the node's word, and later ones do not.
class RemoteProgram final : public detail::Program {
 public:
  RemoteProgram(const std::shared_ptr<detail::Service>& owner, Link& link, std::uint64_t serial)
      : Program(owner), link_(link), handle_(owner, link, serial) {}

  /// `request` has its type and device.
  RequestPtr launch(RequestPtr request, const detail::LaunchRequest& launch);
  /// That of a `launch` request.
  [[nodiscard]] std::string body_of(std::size_t device, const detail::LaunchRequest& launch) const;

 private:
  void encode(std::size_t device, const detail::LaunchRequest& launch, std::string& body,
              std::string& form) const;

  Link& link_;
  const Handle handle_;
  SpinMutex mutex_;
  boost::unordered_flat_set<std::string, std::hash<std::string_view>> forms_;
};

}  // namespace peerlane::client
