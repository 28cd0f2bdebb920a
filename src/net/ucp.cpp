#include "net/ucp.hpp"

#include <dlfcn.h>
#include <link.h>
#include <ucm/api/ucm.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <list>
#include <optional>
#include <vector>

#include "base/environment.hpp"
#include "base/log.hpp"
#include "base/shared_library.hpp"

namespace peerlane::net {
namespace {

/// UCX takes these as it is loaded.
class KeptHandlers {
 public:
  KeptHandlers() {
    for (std::size_t i = 0; i < signals.size(); ++i) sigaction(signals[i], nullptr, &before_[i]);
  }
  KeptHandlers(const KeptHandlers&) = delete;
  KeptHandlers& operator=(const KeptHandlers&) = delete;
  ~KeptHandlers() {
    for (std::size_t i = 0; i < signals.size(); ++i) sigaction(signals[i], &before_[i], nullptr);
  }

 private:
  static constexpr std::array signals{SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE};

  std::array<struct sigaction, signals.size()> before_{};
};

/// As it is loaded, UCX patches the code of `mmap` and moves the program break, which corrupts the
/// heap if another thread allocates. Only a variable stops it. `setenv` could free the list under a
/// reader, so the list is swapped for one that is never freed.
class WithoutMemoryHooks {
 public:
  WithoutMemoryHooks() {
    static auto& lists = *new std::list<std::vector<char*>>;  // A load that fails is tried again.
    std::vector<char*>& longer = lists.emplace_back();
    for (char** each = before_; each != nullptr && *each != nullptr; ++each)
      longer.push_back(*each);
    if (environment("UCX_MEM_EVENTS").empty())
      longer.push_back(const_cast<char*>("UCX_MEM_EVENTS=no"));
    longer.push_back(nullptr);
    environ = own_ = longer.data();
  }
  WithoutMemoryHooks(const WithoutMemoryHooks&) = delete;
  WithoutMemoryHooks& operator=(const WithoutMemoryHooks&) = delete;
  ~WithoutMemoryHooks() {
    if (environ == own_) environ = before_;
  }

 private:
  char** const before_ = environ;
  char** own_ = nullptr;
};

/// The system's, and then that of NVIDIA's wheel beside the Python package, which has no RDMA so
/// far.
std::vector<std::string> candidates() {
  if (const std::string named = environment("PEERLANE_UCX"); !named.empty()) return {named};
  std::vector<std::string> all{"libucp.so.0"};
  Dl_info own{};
  if (dladdr(reinterpret_cast<const void*>(&candidates), &own) == 0) return all;
  const std::filesystem::path module = own.dli_fname;
  if (module.is_absolute() && module.filename().string().starts_with("_native."))
    all.push_back(module.parent_path().parent_path() / "libucx/lib/libucp.so.0");
  return all;
}

/// The objects of this process that are UCX's library of memory hooks.
int count_hook_libraries() {
  int count = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* object, std::size_t, void* total) {
        const std::string name = std::filesystem::path(object->dlpi_name).filename();
        *static_cast<int*>(total) += name.starts_with("libucm.") || name.starts_with("libucm-");
        return 0;
      },
      &count);
  return count;
}

SharedLibrary& open_first(std::optional<SharedLibrary>& library) {
  const KeptHandlers handlers;
  const WithoutMemoryHooks no_hooks;
  std::string reasons;
  for (const std::string& path : candidates()) {
    const Failure failure = attempt([&] { library.emplace(path); });
    if (!failure) return *library;
    reasons += fmt::format("{}{}", reasons.empty() ? "" : "; ", failure->what());
  }
  raise(Errc::unavailable, "UCX cannot be loaded ({}); install it, or name it in PEERLANE_UCX",
        reasons);
}

Ucp load_ucp() {
  constexpr unsigned oldest = 13;
  const int loaded_before = count_hook_libraries();
  std::optional<SharedLibrary> opened;
  SharedLibrary& library = open_first(opened);
  library.pin();
  Ucp api;
  if (count_hook_libraries() > loaded_before && environment("UCX_MEM_EVENTS").empty()) {
    api.allows_hooks = &library.symbol<ucm_global_config_t*>("ucm_global_opts")->enable_events;
    *api.allows_hooks = 1;
  }
#define PEERLANE_RESOLVE_UCP(name) api.name = library.symbol<decltype(api.name)>(#name);
  PEERLANE_UCP_SYMBOLS(PEERLANE_RESOLVE_UCP)
#undef PEERLANE_RESOLVE_UCP
  unsigned major = 0;
  api.ucp_get_version(&major, &api.minor_version, &api.release);
  if (major != 1 || api.minor_version < oldest)
    raise(Errc::unavailable, "UCX has the version {}.{}; install 1.{} or a later one", major,
          api.minor_version, oldest);
  return api;
}

thread_local std::string* threads_complaints = nullptr;

ucs_log_func_rc_t take_complaint(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                                 ucs_log_level_t level, const ucs_log_component_config_t* /*part*/,
                                 const char* format, va_list arguments) {
  if (threads_complaints == nullptr ||
      (level != UCS_LOG_LEVEL_ERROR && level != UCS_LOG_LEVEL_WARN))
    return UCS_LOG_FUNC_RC_CONTINUE;
  std::array<char, 400> line{};
  std::vsnprintf(line.data(), line.size(), format, arguments);
  if (threads_complaints->size() < line.size())
    attempt([&] {
      threads_complaints->append(threads_complaints->empty() ? "" : "; ").append(line.data());
    });
  return UCS_LOG_FUNC_RC_STOP;
}

}  // namespace

const Ucp& ucp() {
  static const Ucp api = load_ucp();
  return api;
}

WithoutNewHooks::WithoutNewHooks() {
  const std::lock_guard lock(mutex);
  if (count++ == 0 && allows_hooks_ != nullptr) *allows_hooks_ = 0;
}

WithoutNewHooks::~WithoutNewHooks() {
  const std::lock_guard lock(mutex);
  if (--count == 0 && allows_hooks_ != nullptr) *allows_hooks_ = 1;
}

UcxComplaints::UcxComplaints() : outer_(std::exchange(threads_complaints, &text_)) {
  const std::lock_guard lock(mutex);
  if (count++ == 0) ucp().ucs_log_push_handler(take_complaint);
}

UcxComplaints::~UcxComplaints() {
  threads_complaints = outer_;
  if (!text_.empty()) attempt([&] { log::info("UCX says: " + text_); });
  const std::lock_guard lock(mutex);
  if (--count == 0) ucp().ucs_log_pop_handler();
}

Failure ucx_failure(ucs_status_t status, const char* call) {
  if (status == UCS_OK) return {};
  const std::string said =
      threads_complaints != nullptr ? std::exchange(*threads_complaints, {}) : "";
  return make_failure(Errc::unavailable, "{} failed: {}{}", call, ucp().ucs_status_string(status),
                      said.empty() ? "" : " (" + said + ')');
}

void check_ucx(ucs_status_t status, const char* call) {
  if (status != UCS_OK) raise(ucx_failure(status, call));
}

}  // namespace peerlane::net
