// UCX's library, loaded at run time.
#pragma once

#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

#include <mutex>
#include <string>

#include "base/failure.hpp"

#define PEERLANE_UCP_SYMBOLS(X) \
  X(ucs_status_string)          \
  X(ucs_log_push_handler)       \
  X(ucs_log_pop_handler)        \
  X(ucp_get_version)            \
  X(ucp_config_read)            \
  X(ucp_config_modify)          \
  X(ucp_config_release)         \
  X(ucp_init_version)           \
  X(ucp_cleanup)                \
  X(ucp_context_query)          \
  X(ucp_context_print_info)     \
  X(ucp_mem_map)                \
  X(ucp_mem_unmap)              \
  X(ucp_rkey_pack)              \
  X(ucp_rkey_buffer_release)    \
  X(ucp_ep_rkey_unpack)         \
  X(ucp_rkey_destroy)           \
  X(ucp_worker_create)          \
  X(ucp_worker_destroy)         \
  X(ucp_worker_get_address)     \
  X(ucp_worker_release_address) \
  X(ucp_worker_get_efd)         \
  X(ucp_worker_arm)             \
  X(ucp_worker_progress)        \
  X(ucp_ep_create)              \
  X(ucp_ep_close_nbx)           \
  X(ucp_get_nbx)                \
  X(ucp_request_check_status)   \
  X(ucp_request_free)

namespace peerlane::net {

struct Ucp {
#define PEERLANE_DECLARE_UCP(name) \
  decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  PEERLANE_UCP_SYMBOLS(PEERLANE_DECLARE_UCP)
#undef PEERLANE_DECLARE_UCP

  unsigned minor_version = 0;
  unsigned release = 0;
  /// UCX's switch for its memory hooks. Null if the application has loaded UCX, or set the switch.
  int* allows_hooks = nullptr;
};

/// Loads it on first use, for good, with no memory hooks, and leaves the signal handlers as they
/// were. Throws `unavailable`.
const Ucp& ucp();

/// While one lasts, UCX installs no memory hooks. Afterwards the process's other users of UCX get
/// them when they ask, and so their caches.
class WithoutNewHooks {
 public:
  WithoutNewHooks();
  WithoutNewHooks(const WithoutNewHooks&) = delete;
  WithoutNewHooks& operator=(const WithoutNewHooks&) = delete;
  ~WithoutNewHooks();

 private:
  static inline std::mutex mutex;
  static inline unsigned count = 0;

  int* const allows_hooks_ = ucp().allows_hooks;
};

/// While it lasts, it takes the errors and warnings of this thread, which UCX would print to the
/// application's standard output. They go into the next `ucx_failure`, or else to the log.
class UcxComplaints {
 public:
  UcxComplaints();
  UcxComplaints(const UcxComplaints&) = delete;
  UcxComplaints& operator=(const UcxComplaints&) = delete;
  ~UcxComplaints();

 private:
  static inline std::mutex mutex;
  static inline unsigned count = 0;

  std::string text_;
  std::string* const outer_;
};

/// Null for `UCS_OK`.
Failure ucx_failure(ucs_status_t status, const char* call);
/// Throws that.
void check_ucx(ucs_status_t status, const char* call);

}  // namespace peerlane::net
