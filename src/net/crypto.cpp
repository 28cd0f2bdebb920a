#include "net/crypto.hpp"

#include <fmt/ranges.h>
#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <span>
#include <vector>

#include "base/failure.hpp"

namespace peerlane::net {
namespace {

// By default OpenSSL frees its state at exit, under the threads of a runtime that is still open.
// Only its first call can say otherwise, so this comes before the application's.
[[gnu::constructor(101)]] void keep_openssl_at_exit() {
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
}

constexpr std::size_t x25519_bytes = 32;

void require_openssl(bool worked) {
  if (!worked) raise(Errc::unavailable, "OpenSSL failed: {}", openssl_reason());
}

/// The secret vouches for the other end, so any certificate will do.
void use_throwaway_certificate(SSL_CTX* context) {
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free);
  const std::unique_ptr<X509, decltype(&X509_free)> owned(X509_new(), X509_free);
  X509* const certificate = owned.get();
  require_openssl(key && certificate != nullptr &&
                  X509_gmtime_adj(X509_getm_notBefore(certificate), 0) != nullptr &&
                  X509_gmtime_adj(X509_getm_notAfter(certificate), 0) != nullptr &&
                  X509_set_pubkey(certificate, key.get()) == 1 &&
                  X509_sign(certificate, key.get(), EVP_sha256()) > 0 &&
                  SSL_CTX_use_certificate(context, certificate) == 1 &&
                  SSL_CTX_use_PrivateKey(context, key.get()) == 1);
}

std::string date_of(const ASN1_TIME* time) {
  std::tm parts{};
  require_openssl(ASN1_TIME_to_tm(time, &parts) == 1);
  std::array<char, 64> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%F %T UTC", &parts)};
}

/// For each certificate of a PEM file, why it is not valid now; or nothing.
std::vector<std::string> validity_faults(const std::string& path) {
  std::vector<std::string> faults;
  const std::unique_ptr<BIO, decltype(&BIO_free)> file(BIO_new_file(path.c_str(), "r"), BIO_free);
  while (file) {
    const std::unique_ptr<X509, decltype(&X509_free)> certificate(
        PEM_read_bio_X509_AUX(file.get(), nullptr, nullptr, nullptr), X509_free);
    if (!certificate) break;
    const ASN1_TIME* const start = X509_get0_notBefore(certificate.get());
    const ASN1_TIME* const end = X509_get0_notAfter(certificate.get());
    faults.push_back(X509_cmp_current_time(end) < 0 ? "expired on " + date_of(end) + "; renew it"
                     : X509_cmp_current_time(start) > 0
                         ? "is not valid before " + date_of(start) + "; check the clock"
                         : "");
  }
  ERR_clear_error();
  return faults;
}

}  // namespace

std::string openssl_reason() {
  const unsigned long error = ERR_get_error();
  ERR_clear_error();
  if (ERR_SYSTEM_ERROR(error)) return std::generic_category().message(ERR_GET_REASON(error));
  const char* const reason = ERR_reason_error_string(error);
  return reason != nullptr ? reason : "no reason was given";
}

std::string random_bytes(std::size_t count) {
  std::string bytes(count, '\0');
  require_openssl(
      RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), static_cast<int>(count)) == 1);
  return bytes;
}

std::uint64_t random_token() {
  std::uint64_t token = 0;
  random_bytes(sizeof token).copy(reinterpret_cast<char*>(&token), sizeof token);
  return token | 1;
}

std::string prove(std::string_view secret, std::string_view text) {
  std::string proof(proof_bytes, '\0');
  require_openssl(HMAC(EVP_sha256(), secret.empty() ? "" : secret.data(),
                       static_cast<int>(secret.size()),
                       reinterpret_cast<const unsigned char*>(text.data()), text.size(),
                       reinterpret_cast<unsigned char*>(proof.data()), nullptr) != nullptr);
  return proof;
}

bool same_proof(std::string_view one, std::string_view other) noexcept {
  return one.size() == other.size() && CRYPTO_memcmp(one.data(), other.data(), one.size()) == 0;
}

KeyPair::KeyPair() : key_(EVP_PKEY_Q_keygen(nullptr, nullptr, "X25519"), EVP_PKEY_free) {
  require_openssl(key_ != nullptr);
}

std::string KeyPair::public_key() const {
  std::string key(x25519_bytes, '\0');
  std::size_t size = key.size();
  require_openssl(EVP_PKEY_get_raw_public_key(
                      key_.get(), reinterpret_cast<unsigned char*>(key.data()), &size) == 1);
  return key;
}

std::string KeyPair::secret_with(std::string_view other) const {
  const decltype(key_) theirs(
      EVP_PKEY_new_raw_public_key(EVP_PKEY_X25519, nullptr,
                                  reinterpret_cast<const unsigned char*>(other.data()),
                                  other.size()),
      EVP_PKEY_free);
  const std::unique_ptr<EVP_PKEY_CTX, decltype(&EVP_PKEY_CTX_free)> exchange(
      EVP_PKEY_CTX_new(key_.get(), nullptr), EVP_PKEY_CTX_free);
  require_openssl(exchange && EVP_PKEY_derive_init(exchange.get()) == 1);
  std::string shared(x25519_bytes, '\0');
  std::size_t size = shared.size();
  if (!theirs || EVP_PKEY_derive_set_peer(exchange.get(), theirs.get()) != 1 ||
      EVP_PKEY_derive(exchange.get(), reinterpret_cast<unsigned char*>(shared.data()), &size) != 1)
    raise(Errc::invalid_argument, "these {} bytes are no X25519 public key: {}", other.size(),
          openssl_reason());
  // As RFC 7748 advises, both public keys go into it. As digits, it cannot end in white space.
  const std::string own = public_key();
  const auto [first, second] = std::minmax<std::string_view>({own, other});
  const std::string secret = prove(shared, fmt::format("{}{}", first, second));
  return fmt::format("{:02x}", fmt::join(std::as_bytes(std::span(secret)), ""));
}

TlsContext make_tls_context(const Tls& options) {
  if (options.certificate_file.empty() != options.key_file.empty() ||
      (!options.authority_file.empty() && options.key_file.empty()))
    raise(Errc::invalid_argument,
          "tls lacks a file; give certificate_file and key_file together, and both with "
          "authority_file");
  TlsContext owned(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX* const context = owned.get();
  require_openssl(context != nullptr &&
                  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
                  SSL_CTX_set_num_tickets(context, 0) == 1);
  // Or an encrypted key would make OpenSSL ask at the terminal.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return 0; });
  if (options.key_file.empty()) {
    use_throwaway_certificate(context);
    return owned;
  }

  const auto load = [](const char* what, const std::string& path, int result) {
    if (result != 1)
      raise(Errc::invalid_argument, "tls.{} {} cannot be used: {}; give an unencrypted PEM file",
            what, quote(path), openssl_reason());
  };
  load("certificate_file", options.certificate_file,
       SSL_CTX_use_certificate_chain_file(context, options.certificate_file.c_str()));
  load("key_file", options.key_file,
       SSL_CTX_use_PrivateKey_file(context, options.key_file.c_str(), SSL_FILETYPE_PEM));
  load("key_file", options.key_file, SSL_CTX_check_private_key(context));
  if (!options.authority_file.empty()) {
    load("authority_file", options.authority_file,
         SSL_CTX_load_verify_file(context, options.authority_file.c_str()));
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  }
  return owned;
}

void check_validity(const Tls& options) {
  make_tls_context(options);
  const auto refuse = [](const char* what, const std::string& path, const std::string& fault) {
    raise(Errc::invalid_argument, "tls.{} {} has a certificate that {}", what, quote(path), fault);
  };
  for (const std::string& fault : validity_faults(options.certificate_file)) {
    if (!fault.empty()) refuse("certificate_file", options.certificate_file, fault);
  }
  // A bundle of authorities may well have some that are out of use.
  const std::vector<std::string> faults = validity_faults(options.authority_file);
  if (!faults.empty() && std::ranges::count(faults, "") == 0)
    refuse("authority_file", options.authority_file, faults.front());
}

}  // namespace peerlane::net
