#include "tools/cli/login.hpp"

#include "base/environment.hpp"
#include "base/failure.hpp"
#include "net/handshake.hpp"
#include "node/config.hpp"

namespace peerlane::cli {

std::string LoginOptions::secret_for(const std::string& url) const {
  std::string secret =
      secret_file.empty() ? environment("PEERLANE_SECRET") : node::read_secret_file(secret_file);
  if (url.starts_with("tcp:") && net::Credentials(secret, false).secret.empty())
    raise(Errc::invalid_argument,
          "TCP needs the secret that both ends share; give --secret-file, or set PEERLANE_SECRET");
  return secret;
}

std::optional<Tls> LoginOptions::wanted_tls() const {
  const auto& [certificate, key, authority] = tls;
  if (uses_tls || !certificate.empty() || !key.empty() || !authority.empty()) return tls;
  return {};
}

}  // namespace peerlane::cli
