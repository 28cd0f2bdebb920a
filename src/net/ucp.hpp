// UCX's library, loaded at run time.
#pragma once

#include <ucp/api/ucp.h>

#include "base/failure.hpp"

#define PEERLANE_UCP_SYMBOLS(X) \
  X(ucs_status_string)          \
  X(ucp_config_read)            \
  X(ucp_config_modify)          \
  X(ucp_config_release)         \
  X(ucp_init_version)           \
  X(ucp_cleanup)                \
  X(ucp_context_query)          \
  X(ucp_mem_map)                \
  X(ucp_mem_unmap)              \
  X(ucp_worker_create)          \
  X(ucp_worker_destroy)         \
  X(ucp_worker_get_address)     \
  X(ucp_worker_release_address) \
  X(ucp_worker_get_efd)         \
  X(ucp_worker_arm)             \
  X(ucp_worker_progress)        \
  X(ucp_ep_create)              \
  X(ucp_ep_close_nbx)           \
  X(ucp_tag_send_sync_nbx)      \
  X(ucp_tag_recv_nbx)           \
  X(ucp_request_check_status)   \
  X(ucp_request_cancel)         \
  X(ucp_request_free)

namespace peerlane::net {

struct Ucp {
#define PEERLANE_DECLARE_UCP(name) \
  decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  PEERLANE_UCP_SYMBOLS(PEERLANE_DECLARE_UCP)
#undef PEERLANE_DECLARE_UCP
};

/// Loads it on first use, for good, and leaves the signal handlers as they were. Throws
/// `unavailable`.
const Ucp& ucp();

/// Null for `UCS_OK`.
Failure ucx_failure(ucs_status_t status, const char* call);

}  // namespace peerlane::net
