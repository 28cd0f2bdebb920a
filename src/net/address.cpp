#include "net/address.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <filesystem>
#include <memory>
#include <system_error>

#include "base/failure.hpp"

namespace peerlane::net {

Url Url::parse(std::string_view text) {
  const auto refuse = [&](std::string_view fault) {
    raise(Errc::invalid_argument,
          "the address {} {}; give one like unix:/run/a.sock, tcp://node1:7000 or tcp://[::1]:7000",
          quote(text), fault);
  };
  if (std::any_of(text.begin(), text.end(), [](unsigned char letter) { return letter < ' '; }))
    refuse("has a control character");

  Url url;
  if (text.starts_with("unix:")) {
    if (text.size() == 5) refuse("has no path");
    url.path = std::filesystem::absolute(text.substr(5));
    if (constexpr std::size_t max = sizeof sockaddr_un::sun_path - 1; url.path.size() > max)
      refuse(fmt::format("has a full path of {} bytes, and a socket's may have {}", url.path.size(),
                         max));
    return url;
  }
  if (!text.starts_with("tcp://")) refuse("is of no known kind");
  const std::string_view rest = text.substr(6);
  const std::size_t colon = rest.rfind(':');
  const std::string_view digits = colon != std::string_view::npos ? rest.substr(colon + 1) : "";
  const auto [end, status] = std::from_chars(digits.begin(), digits.end(), url.port);
  if (status != std::errc{} || end != digits.end()) refuse("has no port from 0 to 65535");

  std::string_view host = rest.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find(':') != std::string_view::npos) {
    refuse("has no brackets around its IPv6 address");
  }
  if (host.empty() || host.find_first_of(" /[]@") != std::string_view::npos)
    refuse("has no valid host");
  url.host = host;
  return url;
}

std::string Url::text() const {
  if (is_unix()) return "unix:" + path;
  return host.find(':') != std::string::npos ? fmt::format("tcp://[{}]:{}", host, port)
                                             : fmt::format("tcp://{}:{}", host, port);
}

std::vector<std::pair<std::string, std::string>> interface_addresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0)
    raise(Errc::unavailable, "the network interfaces cannot be listed: {}",
          std::generic_category().message(errno));
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owned(first, freeifaddrs);
  std::vector<std::pair<std::string, std::string>> all;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    std::array<char, NI_MAXHOST> host{};
    // An address with a `%` is link-local, and means nothing without its interface.
    if (each->ifa_addr != nullptr && (each->ifa_flags & IFF_UP) != 0 &&
        getnameinfo(each->ifa_addr, sizeof(sockaddr_storage), host.data(), host.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0 &&
        std::string_view(host.data()).find('%') == std::string_view::npos)
      all.emplace_back(each->ifa_name, host.data());
  }
  return all;
}

}  // namespace peerlane::net
