#include "net/ucp.hpp"

#include <array>
#include <csignal>
#include <optional>

#include "base/environment.hpp"
#include "base/shared_library.hpp"

namespace peerlane::net {
namespace {

/// UCX takes these as it is loaded. Only variables would stop it, and a library may not set those.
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

Ucp load_ucp() {
  const KeptHandlers handlers;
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
