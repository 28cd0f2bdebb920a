#include "net/handshake.hpp"

#include <array>
#include <cstring>

#include "net/crypto.hpp"

namespace peerlane::net {
namespace {

struct Hello {
  static constexpr std::size_t prefix_bytes = 12;  ///< What every version has.

  [[nodiscard]] std::span<char> bytes() { return {reinterpret_cast<char*>(this), sizeof *this}; }
  [[nodiscard]] std::string_view text() const {
    return {reinterpret_cast<const char*>(this), sizeof *this};
  }

  std::array<char, 8> magic{'p', 'e', 'e', 'r', 'l', 'a', 'n', 'e'};
  std::uint32_t version = wire_version;
  std::uint32_t tls = 0;
  std::array<char, 32> challenge{};
};

class Handshake : public std::enable_shared_from_this<Handshake> {
 public:
  Handshake(SocketPtr socket, bool dialled, Credentials credentials, Done done)
      : socket_(std::move(socket)),
        dialled_(dialled),
        credentials_(socket_->remote().is_unix() ? Credentials{} : std::move(credentials)),
        done_(std::move(done)) {}

  void greet() {
    own_.tls = credentials_.tls ? 1 : 0;
    random_bytes(own_.challenge.size()).copy(own_.challenge.data(), own_.challenge.size());
    socket_->write(own_.text(), {}, then(&Handshake::read_prefix));
  }

 private:
  Done then(void (Handshake::*step)()) {
    return [self = shared_from_this(), step](const Failure& failure) {
      if (const Failure ended = failure ? failure : attempt([&] { (*self.*step)(); }))
        self->done_(ended);
    };
  }

  void read_prefix() {
    socket_->read(other_.bytes().first(Hello::prefix_bytes), then(&Handshake::check_prefix));
  }

  void check_prefix() {
    if (other_.magic != own_.magic)
      raise(Errc::unavailable, "it does not speak peerlane's protocol; check the address");
    if (other_.version != wire_version)
      raise(
          Errc::unavailable,
          "it speaks version {} of the protocol, and this runtime {}; run the same release on both",
          other_.version, wire_version);
    socket_->read(other_.bytes().subspan(Hello::prefix_bytes), then(&Handshake::secure));
  }

  void secure() {
    if (other_.tls != own_.tls)
      raise(Errc::unauthorized, "only {} uses TLS; set `.tls` on both or on neither",
            credentials_.tls ? "this runtime" : "the other end");
    credentials_.tls ? socket_->secure(!dialled_, then(&Handshake::exchange_proofs))
                     : exchange_proofs();
  }

  // The listener goes second, so that a stranger gets nothing to guess the secret against.
  void exchange_proofs() {
    said_ =
        fmt::format("{}{}{}", (dialled_ ? own_ : other_).text(), (dialled_ ? other_ : own_).text(),
                    credentials_.tls ? socket_->binding() : "");
    if (!dialled_) return read_proof();
    given_ = prove(credentials_.secret, "D" + said_);
    socket_->write(given_, {}, then(&Handshake::read_proof));
  }

  void read_proof() {
    socket_->read(found_, then(dialled_ ? &Handshake::finish : &Handshake::answer));
  }

  void answer() {
    for (const std::string& secret : credentials_.other_secrets) {
      if (is_proof_of(secret)) credentials_.secret = secret;
    }
    given_ = is_proof_of(credentials_.secret) ? prove(credentials_.secret, "L" + said_)
                                              : std::string(proof_bytes, '\0');
    socket_->write(given_, {}, then(&Handshake::finish));
  }

  void finish() {
    if (!is_proof_of(credentials_.secret))
      raise(Errc::unauthorized, "the secrets differ; give both runtimes the same `.secret`");
    done_({});
  }

  [[nodiscard]] bool is_proof_of(std::string_view secret) const {
    return same_proof(prove(secret, (dialled_ ? "L" : "D") + said_),
                      {found_.data(), found_.size()});
  }

  SocketPtr socket_;
  bool dialled_;
  Credentials credentials_;
  Done done_;
  Hello own_;
  Hello other_;
  std::string said_;
  std::string given_;
  std::array<char, proof_bytes> found_{};
};

}  // namespace

void authenticate(const SocketPtr& socket, bool dialled, const Credentials& credentials,
                  Done done) {
  std::make_shared<Handshake>(socket, dialled, credentials, std::move(done))->greet();
}

}  // namespace peerlane::net
