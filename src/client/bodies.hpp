// The bodies of the requests that a plan can hold too, but for a launch's.
#pragma once

#include "client/remote_memory.hpp"

namespace peerlane::client {

[[noreturn]] void refuse_on_node(const char* what, const char* remedy);
inline void refuse_stream(Stream stream) {
  if (stream) refuse_on_node("a stream", "synchronise it, and leave `.stream` out");
}

inline std::string manifest_of(detail::View view) {
  return view.manifest != nullptr ? view.manifest->encoded() : "";
}

// These refuse a stream, and throw as `ref_of` does.
std::string fill_body(Link& link, detail::View to, std::span<const std::byte> pattern,
                      Stream stream);
std::string half_body(Link& link, std::uint64_t id, detail::View view,
                      const TransferOptions& options);
std::string copy_body(Link& link, detail::View from, detail::View to,
                      const TransferOptions& options);
/// `theirs` may be null.
std::string access_body(Link& link, detail::View own, const detail::RemoteView& remote,
                        const Manifest* theirs, const AccessOptions& options);

}  // namespace peerlane::client
