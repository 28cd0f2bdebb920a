// Addresses that need the machine's resolver, or its IPv6.
#include <dlfcn.h>
#include <netdb.h>

#include <atomic>
#include <filesystem>

#include "tests/peers/support.hpp"

namespace {

constexpr std::string_view stuck_name = "stuck.invalid";
std::atomic<int> stuck_lookups{0};
std::atomic<bool> lookups_may_end{false};

}  // namespace

// A name server that does not answer for one name, which never reaches a real one.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int getaddrinfo(const char* name, const char* service, const addrinfo* hints,
                           addrinfo** found) {
  if (name == nullptr || name != stuck_name)
    return reinterpret_cast<decltype(&getaddrinfo)>(dlsym(RTLD_NEXT, "getaddrinfo"))(name, service,
                                                                                     hints, found);
  ++stuck_lookups;
  lookups_may_end.wait(false);
  --stuck_lookups;
  return EAI_AGAIN;
}

namespace {

using namespace test;

bool is_reached_at(const char* address) {
  pl::RuntimeOptions options = peer_options("b", 1);
  options.listen = address;
  std::optional<pl::Runtime> two;
  if (mismatch([&] { two.emplace(options); }, pl::Errc::unavailable).empty()) return false;
  const pl::Runtime one({.devices = {"host"}, .name = "a", .secret = secret});
  one.add_peer("b", two->address());
  one.send_message(1, {}, {.peer = "b", .timeout = test_timeout}).get();
  CHECK(arrives(one, "a", *two, "b"));
  return true;
}

TEST_CASE("a host name works, and a caller need not be known or listen") {
  if (is_reached_at("tcp://localhost:0")) return;
  REQUIRE_FALSE(std::filesystem::exists("/etc/hosts"));
  missing("this machine has no name for itself");
}

TEST_CASE("IPv6 works") {
  if (!is_reached_at("tcp://[::1]:0")) missing("this machine has no IPv6");
}

TEST_CASE("neither a close nor a client's timeout waits for a name to be resolved") {
  const std::string address = "tcp://" + std::string(stuck_name) + ":1";
  {
    const pl::Runtime rt({.devices = {"host"}, .name = "a", .secret = secret});
    rt.add_peer("b", address);
    REQUIRE(eventually([] { return stuck_lookups == 1; }));
  }
  CHECK_FAILS(pl::connect(address, {.secret = secret, .timeout = 100ms}), unavailable, "no answer");
  CHECK(eventually([] { return stuck_lookups == 2; }));
  lookups_may_end = true;
  lookups_may_end.notify_all();
  CHECK(eventually([] { return stuck_lookups == 0; }));
}

}  // namespace
