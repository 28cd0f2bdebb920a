#include "tests/rdma/tap.hpp"

#include <dlfcn.h>
#include <ucp/api/ucp.h>

#include <cstring>
#include <mutex>
#include <set>
#include <utility>

#define REAL(name) reinterpret_cast<decltype(&(name))>(dlsym(RTLD_NEXT, #name))

namespace tap {
namespace {

using peerlane::address_of;

constexpr unsigned first_for_gpus = 16;

std::mutex mutex;
Log recorded;
Faults faults;
std::set<ucp_mem_h> on_gpu;
std::map<ucp_ep_h, ucp_worker_h> workers;
std::set<ucp_worker_h> closing;
bool answers_inline = true;

unsigned real_minor_version() {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  REAL(ucp_get_version)(&major, &minor, &release);
  return minor;
}

}  // namespace

Log take_log() {
  const std::lock_guard lock(mutex);
  return std::exchange(recorded, {});
}

std::size_t live_gpu_registrations() {
  const std::lock_guard lock(mutex);
  return on_gpu.size();
}

void set(Faults next) {
  const std::lock_guard lock(mutex);
  faults = std::move(next);
}

// NOLINTBEGIN(readability-identifier-naming): UCX's names
extern "C" {

void ucp_get_version(unsigned* major_version, unsigned* minor_version, unsigned* release_number) {
  *major_version = 1;
  *minor_version = std::max(real_minor_version(), first_for_gpus);
  *release_number = 0;
}

ucs_status_t ucp_config_modify(ucp_config_t* config, const char* name, const char* value) {
  const std::lock_guard lock(mutex);
  const std::string key = name;
  std::string passed = recorded.settings[key] = value;
  if (key == "TLS") answers_inline = true;  // A new context's first setting.
  if (key == "IB_TX_INLINE_RESP") answers_inline = passed != "0";
  if (key == "NET_DEVICES" && passed.starts_with("mlx5_")) return UCS_OK;  // Of a made-up machine.
  if (key == "PROTO_ENABLE" && real_minor_version() < first_for_gpus) return UCS_OK;
  if (key == "TLS") passed = passed.substr(0, passed.find(",cuda_copy"));
  if (const char* instead = std::getenv("TAP_TLS"); instead != nullptr) {
    if (key == "PROTO_EMULATION_ENABLE" || key.starts_with("IB_") || key.starts_with("UD_"))
      return UCS_OK;
    if (key == "TLS") passed = instead;
  }
  return REAL(ucp_config_modify)(config, name, passed.c_str());
}

ucs_status_t ucp_context_query(ucp_context_h context_p, ucp_context_attr_t* attr) {
  const ucs_status_t status = REAL(ucp_context_query)(context_p, attr);
  attr->memory_types |= 1U << UCS_MEMORY_TYPE_CUDA;
  return status;
}

ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t* params,
                         ucp_mem_h* memh_p) {
  const peerlane::Extent extent{address_of(params->address),
                                address_of(params->address) + params->length};
  const bool is_gpus = params->memory_type == UCS_MEMORY_TYPE_CUDA;
  ucp_mem_map_params_t as_host = *params;
  as_host.memory_type = UCS_MEMORY_TYPE_HOST;
  const std::lock_guard lock(mutex);
  recorded.registrations.push_back({extent, is_gpus, std::this_thread::get_id()});
  if (faults.refuses && faults.refuses(extent)) return UCS_ERR_IO_ERROR;
  const ucs_status_t status = REAL(ucp_mem_map)(context, &as_host, memh_p);
  if (status == UCS_OK && is_gpus) on_gpu.insert(*memh_p);
  return status;
}

ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memh) {
  const std::lock_guard lock(mutex);
  on_gpu.erase(memh);
  return REAL(ucp_mem_unmap)(context, memh);
}

ucs_status_t ucp_rkey_pack(ucp_context_h context, ucp_mem_h memh, void** rkey_buffer_p,
                           std::size_t* size_p) {
  const ucs_status_t status = REAL(ucp_rkey_pack)(context, memh, rkey_buffer_p, size_p);
  const std::lock_guard lock(mutex);
  if (on_gpu.contains(memh) && faults.skips_adapters && faults.skips_adapters())
    std::memset(*rkey_buffer_p, 0, sizeof(std::uint64_t));
  return status;
}

ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t* params, ucp_ep_h* ep_p) {
  const ucs_status_t status = REAL(ucp_ep_create)(worker, params, ep_p);
  const std::lock_guard lock(mutex);
  if (status == UCS_OK) workers[*ep_p] = worker;
  closing.erase(worker);
  return status;
}

ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t* param) {
  {
    const std::lock_guard lock(mutex);
    closing.insert(workers.extract(ep).mapped());
  }
  return REAL(ucp_ep_close_nbx)(ep, param);
}

unsigned ucp_worker_progress(ucp_worker_h worker) {
  static const auto real = REAL(ucp_worker_progress);
  if (const std::lock_guard lock(mutex); faults.is_stalled && !closing.contains(worker)) return 0;
  return real(worker);
}

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void* buffer, std::size_t count,
                             std::uint64_t remote_addr, ucp_rkey_h rkey,
                             const ucp_request_param_t* param) {
  const Read read{{address_of(buffer), address_of(buffer) + count},
                  {remote_addr, remote_addr + count}};
  {
    const std::lock_guard lock(mutex);
    recorded.reads.push_back(read);
    const Fate fate = faults.fate ? faults.fate(read) : Fate::passes;
    if (fate == Fate::fails) return UCS_STATUS_PTR(UCS_ERR_IO_ERROR);  // NOLINT(*-int-to-ptr)
    if (fate == Fate::is_spoilt) count /= 2;
    // Such an answer comes within its completion, from where UCX can copy it only to the host.
    if (answers_inline && read.to.size() <= 64 && param->memory_type == UCS_MEMORY_TYPE_CUDA)
      return UCS_STATUS_PTR(UCS_ERR_CANCELED);  // NOLINT(*-int-to-ptr)
  }
  ucp_request_param_t as_host = *param;
  as_host.memory_type = UCS_MEMORY_TYPE_HOST;
  return REAL(ucp_get_nbx)(ep, buffer, count, remote_addr, rkey, &as_host);
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace tap
