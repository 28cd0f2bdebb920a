// What the network takes from OpenSSL. All throw `unavailable` if that fails.
#pragma once

#include <peerlane/peers.hpp>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct evp_pkey_st;  // NOLINT(readability-identifier-naming): OpenSSL's name
struct ssl_ctx_st;   // NOLINT(readability-identifier-naming): OpenSSL's name

namespace peerlane::net {

inline constexpr std::size_t proof_bytes = 32;

/// Takes the first error of this thread, and drops the others.
std::string openssl_reason();

std::string random_bytes(std::size_t count);
/// Never 0.
std::uint64_t random_token();
/// HMAC-SHA-256.
std::string prove(std::string_view secret, std::string_view text);
/// Takes as long wherever they differ.
bool same_proof(std::string_view one, std::string_view other) noexcept;

/// One side of an X25519 key exchange.
class KeyPair {
 public:
  KeyPair();

  [[nodiscard]] std::string public_key() const;
  /// Text that only this and the owner of that key can compute. Throws `invalid_argument` unless it
  /// is a public key.
  [[nodiscard]] std::string secret_with(std::string_view other) const;

 private:
  std::unique_ptr<evp_pkey_st, void (*)(evp_pkey_st*)> key_;
};

using TlsContext = std::unique_ptr<ssl_ctx_st, void (*)(ssl_ctx_st*)>;

/// For both ends of TLS 1.3. Throws `invalid_argument` for files that it cannot use.
TlsContext make_tls_context(const Tls& options);
/// Throws `invalid_argument` as well if a certificate of `certificate_file`, or each of
/// `authority_file`, has expired or is not valid yet.
void check_validity(const Tls& options);

}  // namespace peerlane::net
