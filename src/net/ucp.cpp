#include "net/ucp.hpp"

#include <unistd.h>

#include <array>
#include <csignal>
#include <list>
#include <optional>
#include <vector>

#include "base/environment.hpp"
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

Ucp load_ucp() {
  const KeptHandlers handlers;
  const WithoutMemoryHooks no_hooks;
  std::optional<SharedLibrary> library;
  if (const Failure failure =
          attempt([&] { library.emplace(environment("PEERLANE_UCX", "libucp.so.0")); }))
    raise(Errc::unavailable, "UCX cannot be loaded ({}); install it, or name it in PEERLANE_UCX",
          failure->what());
  library->pin();
  Ucp api;
#define PEERLANE_RESOLVE_UCP(name) api.name = library->symbol<decltype(api.name)>(#name);
  PEERLANE_UCP_SYMBOLS(PEERLANE_RESOLVE_UCP)
#undef PEERLANE_RESOLVE_UCP
  return api;
}

}  // namespace

const Ucp& ucp() {
  static const Ucp api = load_ucp();
  return api;
}

Failure ucx_failure(ucs_status_t status, const char* call) {
  if (status == UCS_OK) return {};
  return make_failure(Errc::unavailable, "{} failed: {}; check UCX_TLS and UCX_NET_DEVICES", call,
                      ucp().ucs_status_string(status));
}

}  // namespace peerlane::net
